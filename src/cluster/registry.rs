//! The registry client and the signing keys that the settings describe.
