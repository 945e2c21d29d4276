//! What a branch can open through its tunnel.
