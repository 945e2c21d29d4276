//! Changes to a controller's config that would cut branches off.
