//! The story that `make demo` tells and `make test` checks: the same steps, with the same assertions.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{Lab, Run, files_config};

const FIRST: &str =
    "pool 0.pool.example.com iburst\ndriftfile /var/lib/chrony/drift\nmakestep 1.0 3\n";
const SECOND: &str =
    "server time.example.com iburst\ndriftfile /var/lib/chrony/drift\nmakestep 1.0 3\n";

/// `say` is given each heading, command and output.
pub fn tell(lab: &Lab, say: &dyn Fn(&str)) -> Result<()> {
    let show = |mut command: Command| {
        let words: Vec<String> = command
            .get_args()
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        say(&format!(
            "$ {} {}",
            command
                .get_program()
                .to_string_lossy()
                .rsplit('/')
                .next()
                .unwrap_or_default(),
            words.join(" ")
        ));
        let outcome = command.current_dir(lab.sandbox.dir()).outcome()?;
        say(format!("{}{}", outcome.stderr, outcome.stdout).trim_end());
        ensure!(
            outcome.code == Some(0),
            "{} failed\n{}{}",
            words.join(" "),
            outcome.stderr,
            lab.logs()
        );
        anyhow::Ok(outcome.stdout)
    };
    let all_have = |path: &str, text: Option<&str>, boots: u32| {
        for node in lab.nodes() {
            ensure!(
                node.text(path).as_deref() == text,
                "{path} on {} is {:?}",
                node.name,
                node.text(path)
            );
            ensure!(
                node.boots() == boots,
                "{} has booted {} times",
                node.name,
                node.boots()
            );
        }
        anyhow::Ok(())
    };
    let wait = ["--wait", "--timeout", "150s"];
    let follow = |args: &[&str]| show(lab.laminate(&[args, &wait].concat()));

    say(
        "\n== 1. Label the pool. Its nodes download the image, then drain and reboot one at a time.",
    );
    lab.write_files("50-chrony", &[("/etc/chrony.conf", FIRST)])?;
    follow(&["enable", "worker"])?;
    all_have("/etc/chrony.conf", Some(FIRST), 2)?;
    show(lab.laminate(&["status", "worker"]))?;

    say("\n== 2. Say that chrony.conf needs only a restart of chronyd, and preview an edit.");
    let restart = json!({"type": "Restart", "restart": {"serviceName": "chronyd.service"}});
    lab.configure(
        json!({"settle": "0s", "disruption": {"files": [{"path": "/etc/chrony.conf", "actions": [restart]}]}}),
    )?;
    lab.sandbox.write(
        "chrony.json",
        files_config("50-chrony", "worker", &[("/etc/chrony.conf", SECOND)]).to_string(),
    )?;
    ensure!(
        show(lab.laminate(&["plan", "worker", "-f", "chrony.json"]))?
            .contains("will apply it live (restart chronyd.service)")
    );

    say("\n== 3. Apply it. One file is written on each node, with no drain and no reboot.");
    say("The first node must stay well for 45 s after the restart, and the rest follow at once.");
    let started = Instant::now();
    show(lab.plane.kubectl(&[
        "apply",
        "--server-side",
        "--force-conflicts",
        "-f",
        "chrony.json",
    ]))?;
    follow(&["status", "worker"])?;
    all_have("/etc/chrony.conf", Some(SECOND), 2)?;
    ensure!(lab.nodes().iter().all(|node| {
        node.commands()
            .matches("systemctl restart chronyd.service")
            .count()
            == 1
    }));
    say(&format!(
        "Every node has it after {:.1} s.",
        started.elapsed().as_secs_f64()
    ));

    say("\n== 4. Add a Containerfile step. buildah runs it, and the nodes reboot into the result.");
    lab.set_dockerfile("RUN echo 'built by laminate' > /usr/share/greeting")?;
    follow(&["status", "worker"])?;
    ensure!(show(lab.laminate(&["logs", "worker"]))?.contains("RUN echo"));
    all_have("/usr/share/greeting", Some("built by laminate\n"), 3)?;
    all_have("/etc/chrony.conf", Some(SECOND), 3)?;

    say("\n== 5. Step back, with no build.");
    follow(&["rollback", "worker"])?;
    all_have("/usr/share/greeting", None, 4)?;
    ensure!(lab.api.list("builds")?.len() == 1);

    say("\n== 6. Read the history.");
    show(lab.laminate(&["history", "worker"]))?;
    let history = lab.history()?;
    let column = |field: &str| {
        history
            .iter()
            .map(|entry| entry[field].as_str().unwrap_or_default())
            .collect::<Vec<_>>()
    };
    ensure!(
        column("cause")
            == [
                "rollback to revision 2",
                "custom Dockerfile added",
                "edited 50-chrony",
                "pool taken over"
            ],
        "{history:?}"
    );
    ensure!(
        column("outcome") == ["Succeeded"; 4] && column("image")[0] == column("image")[2],
        "{history:?}"
    );
    Ok(())
}
