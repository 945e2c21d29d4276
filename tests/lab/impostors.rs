//! Only vsup speaks as the branch.
