//! The step `build`: a Dockerfile, built in a Job, that installs things where a real package would.

use anyhow::Result;
use serde_json::json;

use super::Scene;

const DOCKERFILE: &str = r#"FROM configs
RUN mkdir -p /opt/built /usr/local/bin /var/lib/built /usr/lib/bootc/kargs.d
RUN for file in /opt/built/file /usr/local/bin/built /var/lib/built/file; do echo built >$file; done
RUN useradd --system --uid 870 built
RUN echo 'kargs = ["lab.built=1"]' >/usr/lib/bootc/kargs.d/site.toml
"#;

pub fn build(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let edit = json!({"spec": {"source": {"dockerfile": DOCKERFILE}}});
    let build_config = "worker-build-mco-content-custom";

    admin.api.patch("buildconfigs", build_config, &edit)?;
    admin.settle()?;

    for path in [
        "/opt/built/file",
        "/usr/local/bin/built",
        "/var/lib/built/file",
    ] {
        guest.expect_file(path, "built")?;
    }
    guest.run("id built | grep uid=870")?;
    guest.expect_arguments(&["lab.built=1", "lab.first=1"])?;
    guest.expect_right_labels()
}
