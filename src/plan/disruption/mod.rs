//! Two image records and a policy → what a node must do to get from one to the other.
