use anyhow::Result;
use laminate_e2e::{Lab, Run, files_config, holds, objects, wait_until};
use serde_json::json;

use crate::{assert_has, file, ignition, live, roll_out};

#[test]
fn a_bad_config_stops_its_own_pool_alone_until_it_is_corrected() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.write_files("50-a", &[("/etc/a", "good")])?;
    lab.take_over(live(&["/etc/a"]))?;
    let good = lab.annotation("node-1", "mco/desiredImage")?;
    lab.api.apply(
        "machineconfigs",
        &ignition(
            "50-a",
            json!({"storage": {"files": [file("/etc/a", "bad", 644)]}}),
        ),
    )?;
    assert_has(
        &lab.laminate(&["status", "worker", "--wait"]).refusal()?,
        "MachineConfig 50-a: spec.config.storage.files[0] (/etc/a): mode",
    );
    assert!(holds(
        &lab.api.get("machineconfigpools", "worker")?,
        "RenderDegraded"
    ));
    wait_until("an event", || {
        Ok(lab.api.list("default/events")?.iter().any(|event| {
            event["reason"] == "RenderDegraded" && event["message"].to_string().contains("50-a")
        }))
    })?;

    for name in ["infra", "idle"] {
        lab.api.create("machineconfigpools", &objects::pool(name))?;
        lab.api.create(
            "machineconfigs",
            &files_config(name, name, &[("/etc/b", name)]),
        )?;
    }
    lab.laminate(&["enable", "infra", "--wait"]).run()?;
    assert!(
        lab.api.find("layeredpools", "idle")?.is_none()
            && lab.api.get("machineconfigpools", "idle")?["status"].is_null()
    );
    assert_eq!(lab.annotation("node-1", "mco/desiredImage")?, good);

    roll_out(
        &lab,
        &ignition(
            "50-a",
            json!({"storage": {"files": [file("/etc/a", "better", 0o644)], "filesystems": [{"device": "/dev/b"}]}}),
        ),
    )?;
    assert_eq!(lab.nodes()[0].text("/etc/a").as_deref(), Some("better"));
    lab.expect(
        "ConfigWarnings",
        "storage.filesystems: an image cannot carry",
    )?;

    // A node that changes pool takes that pool's image. One that two custom pools select is reported.
    let label = |name: &str| {
        lab.api.patch(
            "nodes",
            "node-1",
            &json!({"metadata": {"labels": {format!("node-role.kubernetes.io/{name}"): ""}}}),
        )
    };
    label("infra")?;
    let infra = lab.api.get("layeredpools", "infra")?["status"]["image"].clone();
    wait_until("the move", || {
        Ok(lab.annotation("node-1", "mco/currentImage")? == infra)
    })?;
    assert_eq!(
        (lab.nodes()[0].text("/etc/a"), lab.nodes()[0].text("/etc/b")),
        (None, Some("infra".into()))
    );
    label("idle")?;
    wait_until("the report", || {
        Ok(lab.api.get("layeredpools", "infra")?["status"]["warnings"]
            .to_string()
            .contains("node-1 matches the pools idle and infra"))
    })?;
    lab.api.delete("machineconfigpools", "infra")?;
    wait_until("the pool and its marks to go", || {
        Ok(lab.api.find("machineconfigpools", "infra")?.is_none()
            && lab.annotation("node-1", "laminate.dev/order")?.is_empty())
    })
}
