//! The step `install`: installs laminate from its image, as `docs/install.md` says. In a held lab,
//! this upgrades it.

use std::fs;

use anyhow::Result;
use serde_json::json;

use super::Scene;
use crate::vm::admin::{Admin, POOL};
use crate::vm::registry;
use crate::{NAMESPACE, Run, objects, tools};

pub fn install(scene: &Scene) -> Result<()> {
    let admin = &scene.admin;
    let image = push_image(admin)?;
    store_registry_access(admin)?;

    let mut install = admin.laminate(&["install", "--image", &image]);
    install.args(["--registry", &registry::reference("laminate")]);
    install.args(["--base", &registry::reference(registry::BASE)]);
    install.args(["--builder-image", &registry::reference("builder")]);
    install.args(["--push-secret", "push", "--pull-secret", "pull"]);
    install.args(["--ca-config-map", "registry-ca"]);
    install.run()?;

    let pool = objects::pool(POOL);
    admin.api.apply("machineconfigpools", &pool)?;
    Ok(())
}

/// Returns the image by its digest.
fn push_image(admin: &Admin) -> Result<String> {
    tools::command("install")
        .arg("-D")
        .arg(tools::laminate()?)
        .arg(admin.binary())
        .run()?;

    let script = tools::repository().join("hack/image.sh");
    let mut push = admin.command(script, &[&registry::reference("laminate-image")]);
    push.env("DIST", admin.sandbox.dir().join("dist"));
    push.env("LAYOUT", admin.sandbox.dir().join("image"));
    push.run()
}

fn store_registry_access(admin: &Admin) -> Result<()> {
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
    admin.api.apply("namespaces", &namespace)?;

    let login = fs::read_to_string(registry::login_file(&admin.sandbox))?;
    for name in ["push", "pull"] {
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name},
            "type": "kubernetes.io/dockerconfigjson",
            "stringData": {".dockerconfigjson": login},
        });
        admin.api.apply("secrets", &secret)?;
    }

    let certificate = fs::read_to_string(registry::authority_file(&admin.sandbox))?;
    let authority = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "registry-ca"},
        "data": {"ca.crt": certificate},
    });
    admin.api.apply("configmaps", &authority)?;
    Ok(())
}
