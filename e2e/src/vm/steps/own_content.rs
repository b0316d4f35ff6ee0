//! The step in which the guest gets content of its own, and keeps it through a power cut.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::Scene;
use crate::objects::{self, node_config};
use crate::vm::{guest, qemu};
use crate::{require, wait_within};

const BOOT_LIMIT: Duration = Duration::from_secs(900);
const ADDRESS: &str = "/etc/site/address";
const KEY: &str = "/etc/site/vpn-key";

pub fn survive_power_cut(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let has_content = || {
        guest.expect_file(ADDRESS, &format!("{} 10.1.0.1", guest::NAME))?;
        guest.expect_file(KEY, "a key of its own")?;
        guest.run(&format!("test $(stat -c %a {KEY}) = 600"))
    };
    let boot = guest.boot_id()?;

    let keys = objects::secret("vpn", json!({guest::NAME: "a key of its own"}));
    admin.api.apply("secrets", &keys)?;
    let spec = json!({
        "nodeNames": [guest::NAME],
        "values": {guest::NAME: {"address": "10.1.0.1"}},
        "templates": [{"path": ADDRESS, "text": "{{ node.name }} {{ values.address }}\n"}],
        "secrets": [{"path": KEY, "secret": "vpn"}],
    });
    admin.api.apply("nodeconfigs", &node_config("net", spec))?;
    admin.settle()?;

    has_content()?;
    guest.expect_right_labels()?;
    ensure!(guest.boot_id()? == boot, "the guest rebooted");

    let known_boot =
        || Ok::<_, anyhow::Error>(admin.guest_node()?["status"]["nodeInfo"]["bootID"].clone());
    let before = known_boot()?;
    qemu::cut_power(&admin.sandbox)?;
    wait_within(BOOT_LIMIT, "the next boot", || {
        require(known_boot()? != before, "it has not come")
    })?;
    has_content()?;

    admin.api.delete("nodeconfigs", "net")?;
    admin.settle()?;
    guest.expect_absent(ADDRESS)?;
    guest.expect_absent(KEY)
}
