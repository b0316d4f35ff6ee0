//! Pull, mount, push, credentials and retries.
