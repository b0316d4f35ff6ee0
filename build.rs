//! Tells the tests whether the data that lies beside the checkout is there.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_shared_data)");

    // A path that does not exist would count as changed at every build.
    let data = "../shared/recordings";
    if std::path::Path::new(data).exists() {
        println!("cargo::rustc-cfg=has_shared_data");
        println!("cargo::rerun-if-changed={data}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
