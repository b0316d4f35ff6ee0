//! The extended disruption rules, from `plan` to a node. A lab node has no kernel of its own and an
//! imitated systemd, so the effects themselves are seen in the guest's step `rules`.

use anyhow::Result;
use laminate_e2e::{Lab, Run, files_config};
use serde_json::json;

use crate::{assert_has, ignition, roll_out};

const TIME_SERVERS: &str = "/etc/systemd/timesyncd.conf.d/a.conf";
const CONDITION: &str = "the node does not run systemd-timesyncd.service";

#[test]
fn a_node_follows_the_extended_rules_as_far_as_it_can() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.take_over(json!({"disruption": {"builtIn": "Extended"}}))?;

    a_condition_that_holds_turns_a_live_change_into_a_reboot(&lab)?;
    a_glob_of_the_pools_beats_a_built_in_rule(&lab)?;
    a_unit_that_does_not_start_takes_the_change_back(&lab)
}

fn a_condition_that_holds_turns_a_live_change_into_a_reboot(lab: &Lab) -> Result<()> {
    let node = &lab.nodes()[0];
    let config = files_config("50-a", "worker", &[(TIME_SERVERS, "[Time]\nNTP=a")]);
    let file = lab.sandbox.write("a.json", config.to_string())?;
    let plan = |format: &[&str]| {
        let mut plan = lab.laminate(&["plan", "worker"]);
        plan.args(format).arg("-f").arg(&file).run()
    };

    assert_has(&plan(&[])?, &format!("Unless: {CONDITION}"));
    assert_has(&plan(&["-o", "json"])?, &format!("{CONDITION:?}"));
    assert_has(&plan(&["-o", "markdown"])?, "a live change, unless");

    roll_out(lab, &config)?;

    assert_eq!(node.boots(), 3);
    assert_has(&node.daemon.log(), CONDITION);
    Ok(())
}

fn a_glob_of_the_pools_beats_a_built_in_rule(lab: &Lab) -> Result<()> {
    let node = &lab.nodes()[0];
    let stop = json!({"type": "Stop", "stop": {"serviceName": "chronyd.service"}});
    let rule = json!({"path": "/etc/systemd/time*/?.conf", "actions": [stop]});
    lab.configure(json!({"disruption": {"files": [rule]}}))?;

    lab.write_files("50-a", &[(TIME_SERVERS, "[Time]\nNTP=b")])?;
    lab.settle("worker")?;

    assert_eq!(node.boots(), 3);
    assert_has(&node.commands(), "systemctl stop chronyd.service");
    Ok(())
}

fn a_unit_that_does_not_start_takes_the_change_back(lab: &Lab) -> Result<()> {
    let node = &lab.nodes()[0];
    let unit = |name: &str, program: &str| {
        let text = format!("[Service]\nExecStart={program}\n[Install]\nWantedBy=multi-user.target");
        json!({"name": name, "enabled": true, "contents": text})
    };
    let units = [unit("a.service", "/bin/a"), unit("b.service", "/bin/false")];
    let config = ignition("60-b", json!({"systemd": {"units": units}}));

    lab.api.apply("machineconfigs", &config)?;
    lab.expect("RevisionDegraded", "Failed to start b.service")?;

    let commands = node.commands();
    let (_, since_start) = commands.split_once("systemctl start b.service").unwrap();
    assert_has(since_start, "systemctl reset-failed b.service");
    assert_has(since_start, "systemctl daemon-reload");
    assert_eq!(node.text("/etc/systemd/system/a.service"), None);
    assert_eq!(node.boots(), 3);
    Ok(())
}
