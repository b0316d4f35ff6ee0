//! The role that offers streams and builds to `oc` where OpenShift does not.
