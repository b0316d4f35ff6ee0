//! A pool, its nodes and the time → what to do next.
