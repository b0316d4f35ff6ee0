//! ImageStream, in the schema of `image.openshift.io/v1`.
