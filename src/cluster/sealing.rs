//! Carries secrets to the nodes of one pool, and to no others.
