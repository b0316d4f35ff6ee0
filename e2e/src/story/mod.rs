//! The story that `make demo` tells and `make test` checks.
//!
//! Both run the same steps with the same assertions, so the demo cannot go stale. It is also the
//! shortest tour of what laminate does.

pub mod staging;

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::objects::text;
use crate::{Lab, Run, files_config};

const CHRONY_CONF: &str = "/etc/chrony.conf";
const FIRST: &str =
    "pool 0.pool.example.com iburst\ndriftfile /var/lib/chrony/drift\nmakestep 1.0 3\n";
const SECOND: &str =
    "server time.example.com iburst\ndriftfile /var/lib/chrony/drift\nmakestep 1.0 3\n";
const GREETING: &str = "/usr/share/greeting";
/// Holds the edit that is previewed and then applied.
const EDIT_FILE: &str = "chrony.json";

struct Story<'a> {
    lab: &'a Lab,
    say: &'a dyn Fn(&str),
}

/// `say` is given each heading, command and output.
pub fn tell(lab: &Lab, say: &dyn Fn(&str)) -> Result<()> {
    let story = Story { lab, say };

    lab.conclude(story.tell())
}

impl Story<'_> {
    fn tell(&self) -> Result<()> {
        self.heading(
            "1. Label the pool. Its nodes download the image, then drain and reboot one at a time.",
        );
        self.take_over()?;

        self.heading(
            "2. Say that chrony.conf needs only a restart of chronyd, and preview an edit.",
        );
        self.preview_edit()?;

        self.heading("3. Apply it. One file is written on each node, with no drain and no reboot.");
        self.apply_edit()?;

        self.heading(
            "4. Add a Containerfile step. buildah runs it, and the nodes reboot into the result.",
        );
        self.build()?;

        self.heading("5. Step back, with no build.");
        self.roll_back()?;

        self.heading("6. Read the history.");
        self.read_history()
    }

    fn take_over(&self) -> Result<()> {
        self.lab.write_files("50-chrony", &[(CHRONY_CONF, FIRST)])?;
        self.follow(&["enable", "worker"])?;

        self.all_have(CHRONY_CONF, Some(FIRST))?;
        self.all_have_booted(2)?;
        self.laminate(&["status", "worker"])?;
        Ok(())
    }

    fn preview_edit(&self) -> Result<()> {
        let restart = json!({"type": "Restart", "restart": {"serviceName": "chronyd.service"}});
        self.lab.configure(json!({
            "settle": "0s",
            "disruption": {"files": [{"path": CHRONY_CONF, "actions": [restart]}]},
        }))?;

        let edit = files_config("50-chrony", "worker", &[(CHRONY_CONF, SECOND)]);
        self.lab.sandbox.write(EDIT_FILE, edit.to_string())?;

        let plan = self.laminate(&["plan", "worker", "-f", EDIT_FILE])?;
        ensure!(plan.contains("will apply it live (restart chronyd.service)"));
        Ok(())
    }

    fn apply_edit(&self) -> Result<()> {
        (self.say)(
            "The first node must stay well for 45 s after the restart, \
             and the rest follow at once.",
        );
        let started = Instant::now();

        let mut apply = self.lab.plane.kubectl(&["apply", "--server-side"]);
        apply.args(["--force-conflicts", "-f", EDIT_FILE]);
        self.show(apply)?;
        self.follow(&["status", "worker"])?;

        self.all_have(CHRONY_CONF, Some(SECOND))?;
        self.all_have_booted(2)?;
        for node in self.lab.nodes() {
            let commands = node.commands();
            let restarts = commands.matches("systemctl restart chronyd.service");
            ensure!(restarts.count() == 1, "{} ran:\n{commands}", node.name);
        }

        let seconds = started.elapsed().as_secs_f64();
        (self.say)(&format!("Every node has it after {seconds:.1} s."));
        Ok(())
    }

    fn build(&self) -> Result<()> {
        let dockerfile = format!("RUN echo 'built by laminate' > {GREETING}");
        self.lab.set_dockerfile(&dockerfile)?;
        self.follow(&["status", "worker"])?;

        let log = self.laminate(&["logs", "worker"])?;
        ensure!(log.contains("RUN echo"));
        self.all_have(GREETING, Some("built by laminate\n"))?;
        self.all_have(CHRONY_CONF, Some(SECOND))?;
        self.all_have_booted(3)
    }

    fn roll_back(&self) -> Result<()> {
        self.follow(&["rollback", "worker"])?;

        ensure!(self.lab.api.list("builds")?.len() == 1);
        self.all_have(GREETING, None)?;
        self.all_have_booted(4)
    }

    fn read_history(&self) -> Result<()> {
        self.laminate(&["history", "worker"])?;

        let history = self.lab.history()?;
        let column = |field: &str| -> Vec<&str> {
            history.iter().map(|entry| text(&entry[field])).collect()
        };
        let causes = [
            "rollback to revision 2",
            "custom Dockerfile added",
            "edited 50-chrony",
            "pool taken over",
        ];

        ensure!(column("cause") == causes, "{history:?}");
        ensure!(column("outcome") == ["Succeeded"; 4], "{history:?}");
        ensure!(history[0]["image"] == history[2]["image"], "{history:?}");
        Ok(())
    }

    fn heading(&self, words: &str) {
        (self.say)(&format!("\n== {words}"));
    }

    /// Shows a command that then follows the rollout.
    fn follow(&self, args: &[&str]) -> Result<()> {
        let mut command = self.lab.laminate(args);
        command.args(["--wait", "--timeout", "150s"]);

        self.show(command)?;
        Ok(())
    }

    fn laminate(&self, args: &[&str]) -> Result<String> {
        self.show(self.lab.laminate(args))
    }

    /// Shows a command that must succeed and all that it prints. Returns its standard output.
    fn show(&self, mut command: Command) -> Result<String> {
        let line = as_typed(&command);
        (self.say)(&format!("$ {line}"));

        let outcome = command.current_dir(self.lab.sandbox.dir()).outcome()?;
        let printed = format!("{}{}", outcome.stderr, outcome.stdout);
        (self.say)(printed.trim_end());

        if outcome.code != Some(0) {
            bail!("{line} failed\n{}{}", outcome.stderr, self.lab.logs());
        }
        Ok(outcome.stdout)
    }

    fn all_have(&self, path: &str, wanted: Option<&str>) -> Result<()> {
        for node in self.lab.nodes() {
            let found = node.text(path);
            if found.as_deref() != wanted {
                bail!("{path} on {} is {found:?}", node.name);
            }
        }
        Ok(())
    }

    fn all_have_booted(&self, times: u32) -> Result<()> {
        for node in self.lab.nodes() {
            let boots = node.boots();
            ensure!(boots == times, "{} has booted {boots} times", node.name);
        }
        Ok(())
    }
}

/// The command, with its program named without a directory.
fn as_typed(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name();

    let mut words = vec![program.unwrap_or_default().to_string_lossy()];
    words.extend(command.get_args().map(|word| word.to_string_lossy()));
    words.join(" ")
}
