//! Carries secrets to the nodes of one pool, and to no others.
//!
//! Every daemon shares one ServiceAccount, so RBAC cannot tell pools apart. Instead an image's
//! secrets are encrypted into one ConfigMap, under a key that belongs to that ConfigMap alone.
//! Each daemon publishes an X25519 public key on its own Node, and the controller grants the
//! ConfigMap's key to the nodes that are to run the image.

mod cipher;
mod cluster_key;
mod config_map;
mod encoding;
mod grant;
mod node_key;
mod own;
#[cfg(test)]
mod tests;

pub use self::cluster_key::ClusterKey;
pub use self::grant::{GRANT_VERSION, fetch};
pub use self::node_key::NodeKey;
pub use self::own::seal_own;
