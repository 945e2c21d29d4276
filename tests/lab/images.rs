//! Boxes that are copied from one image.
