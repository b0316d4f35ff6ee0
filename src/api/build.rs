//! BuildConfig and Build, in the schema of `build.openshift.io/v1`.
