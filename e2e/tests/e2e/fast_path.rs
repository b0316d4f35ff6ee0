//! Live changes that do not wait for the host's tool, and the deployment that follows them.

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::{Lab, Run, wait_until};

use crate::live;

const EDITED: &str = "/etc/live/edited";
const VISITOR: &str = "/etc/live/visitor";
/// The base has it too.
const OVERRIDE: &str = "/etc/chrony.conf";

#[test]
fn live_changes_arrive_while_the_hosts_tool_is_at_work_and_it_catches_up() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.write_files("50-a", &[(EDITED, "1")])?;
    lab.take_over(live(&["/etc/live", OVERRIDE]))?;
    let node = &lab.nodes()[0];

    edits_overtake_a_slow_staging(&lab, node)?;
    an_earlier_deployment_does_not_boot_beneath_later_files(&lab, node)?;

    node.reboot(true)?;
    assert_eq!(node.text(&format!("/usr{EDITED}")).unwrap(), "4");

    a_node_leaves_only_once_its_host_has_caught_up(&lab, node)
}

fn edits_overtake_a_slow_staging(lab: &Lab, node: &Machine) -> Result<()> {
    let base = node.text(OVERRIDE);
    let stagings = || node.commands().matches("admin deploy --stage").count();
    let before = stagings();
    node.set_slow_staging(true)?;

    edit(lab, &[(EDITED, "2"), (OVERRIDE, "ours")])?;
    assert_eq!(node.text(OVERRIDE).unwrap(), "ours");
    wait_until("the staging to begin", || Ok(stagings() > before))?;

    edit(lab, &[(EDITED, "3"), (VISITOR, "here")])?;
    assert_eq!(node.text(EDITED).unwrap(), "3");
    assert_eq!(node.text(OVERRIDE), base);

    node.set_slow_staging(false)?;
    wait_until("a deployment to be unlocked", || {
        Ok(node.sysroot.unlocked().is_some())
    })?;

    assert_eq!(node.text_of_next_boot(EDITED).unwrap(), "3");
    assert_eq!(stagings(), before + 2);
    Ok(())
}

/// That deployment has the visitor, which ostree's merge of `/etc` would bring back.
fn an_earlier_deployment_does_not_boot_beneath_later_files(
    lab: &Lab,
    node: &Machine,
) -> Result<()> {
    let booted = node.sysroot.booted()?;
    node.set_slow_staging(true)?;
    edit(lab, &[(EDITED, "4")])?;

    for is_clean in [true, false] {
        node.reboot(is_clean)?;

        assert_eq!(node.sysroot.booted()?, booted);
        assert_eq!(node.text(EDITED).unwrap(), "4");
        assert_eq!(node.text(VISITOR), None);
    }

    node.set_slow_staging(false)?;
    wait_until("the host to catch up", || {
        Ok(node.text_of_next_boot(EDITED).as_deref() == Some("4"))
    })
}

fn a_node_leaves_only_once_its_host_has_caught_up(lab: &Lab, node: &Machine) -> Result<()> {
    let annotation = |key| lab.annotation("node-1", key);
    lab.settle("worker")?;
    node.set_failing_staging(true)?;
    edit(lab, &[(EDITED, "5")])?;

    lab.laminate(&["disable", "worker", "--no-wait"]).run()?;
    wait_until("the node to say why it stays", || {
        Ok(annotation("mco/reason")?.contains("it cannot leave yet"))
    })?;

    node.set_failing_staging(false)?;
    wait_until("the node to leave", || {
        Ok(annotation("laminate.dev/report")?.is_empty())
    })?;
    assert_eq!(node.text_of_next_boot(EDITED).unwrap(), "5");
    Ok(())
}

fn edit(lab: &Lab, files: &[(&str, &str)]) -> Result<()> {
    lab.write_files("50-a", files)?;
    lab.settle("worker")
}
