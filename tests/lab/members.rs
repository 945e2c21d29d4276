//! Branches follow the fleet's controllers as they come and go.
