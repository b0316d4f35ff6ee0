//! The story: builds in Jobs, a rollout, a live edit, and Jobs that steer a rollout.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{CUSTOM, Cluster};
use crate::real_node::RealNode;
use crate::watch::NodeWatch;
use crate::{Run, objects, wait_for, wait_until};

const SLOW_STEP: &str = "RUN sleep 5 && echo one >/usr/share/custom";

impl Cluster {
    pub(super) fn story(&mut self, trees: &Path, say: &dyn Fn(&str)) -> Result<()> {
        self.install(trees)?;
        say("laminate is installed from its image.");
        let watch = NodeWatch::start(&self.api);

        self.build_packages()?;
        say("A Job installed an RPM with dnf, and a new leader adopted that build.");

        self.build_custom(say)?;

        self.build_with_context()?;
        say("A Job copied a ConfigMap from its context.");

        self.start_build_with_oc()?;
        say("oc start-build ran a Job, through the aggregated server's pod.");

        self.roll_out(&watch)?;
        say("The leader was killed in mid-rollout, and both nodes run the image.");

        self.edit_live()?;
        say("An edit reached both nodes live.");

        self.steer_with_jobs()?;
        say(
            "Jobs prepared and checked each turn once, across a new leader. A failed check went back.",
        );

        let report = wait_for("a clean bill", || self.laminate(&["doctor"])?.run())?;
        say(&report);
        Ok(())
    }

    /// Leaves the pool paused, so that the builds that follow reboot no node.
    fn build_packages(&self) -> Result<()> {
        self.write_file("1")?;
        let spec = json!({
            "settle": "0s",
            "packages": ["greeting"],
            "disruption": objects::no_action_for("/etc/a"),
        });
        let settings = objects::layered_pool("worker", spec);
        self.api.create("layeredpools", &settings)?;
        self.set_paused(true)?;
        self.laminate(&["enable", "worker"])?.run()?;

        self.expect("InProgress", "is Running")?;
        self.kill_leader()?;
        self.expect("InProgress", "paused")?;

        let builds = self.api.list("builds")?.len();
        ensure!(builds == 1, "the build was not adopted: there are {builds}");
        let log = self.build_log()?;
        ensure!(log.contains("greeting"), "the build's log is:\n{log}");
        Ok(())
    }

    fn build_custom(&self, say: &dyn Fn(&str)) -> Result<()> {
        self.set_dockerfile("RUN echo about to fail && false")?;
        self.expect("ImageBuildDegraded", "about to fail")?;

        let with_label = format!("{SLOW_STEP}\nLABEL a=b");
        for (kind, dockerfile) in [("cold", SLOW_STEP), ("cached", &with_label)] {
            let started = Instant::now();
            let before = self.revision()?;

            self.set_dockerfile(dockerfile)?;
            wait_until("the build", || Ok(self.revision()? != before))?;

            let seconds = started.elapsed().as_secs_f64();
            say(&format!(
                "A {kind} custom build, with a step of 5 s, made a revision in {seconds:.1} s."
            ));
        }

        let log = self.build_log()?;
        ensure!(log.contains("Using cache"), "the layer cache was not used");
        Ok(())
    }

    fn build_with_context(&self) -> Result<()> {
        let before = self.revision()?;
        let files = json!({"metadata": {"name": "site"}, "data": {"motd": "hello"}});
        self.api.create("configmaps", &files)?;

        let spec = json!({"spec": {
            "dockerfile": format!("{SLOW_STEP}\nCOPY site /usr/share/site"),
            "buildContext": [{"configMap": "site", "path": "site"}],
        }});
        self.api.patch("layeredpools", "worker", &spec)?;

        // The BuildConfig still has the Dockerfile of the builds before.
        self.expect("Degraded", "remove one of them")?;
        self.set_dockerfile("")?;

        wait_until("the build", || Ok(self.revision()? != before))
    }

    fn start_build_with_oc(&self) -> Result<()> {
        let oc = |args: &[&str]| self.plane.command("oc", args).run();
        wait_for("oc", || oc(&["get", "bc"]))?;

        let log = oc(&["start-build", CUSTOM, "--follow", "--wait"])?;
        ensure!(log.contains("STEP"), "oc followed no log:\n{log}");
        Ok(())
    }

    fn roll_out(&self, watch: &NodeWatch) -> Result<()> {
        self.set_paused(false)?;
        wait_until("a node's turn", || {
            Ok(!watch.seen().ever_cordoned.is_empty())
        })?;
        self.kill_leader()?;
        self.settle()?;

        self.all_have("/usr/share/packaged", "packaged\n")?;
        self.all_have("/usr/share/custom", "one\n")?;
        self.all_have("/usr/share/site/motd", "hello")?;

        let most = watch.seen().most_cordoned;
        ensure!(most == 1, "{most} nodes were cordoned at once");
        for node in self.api.list("nodes")? {
            let is_schedulable = node["spec"]["unschedulable"].is_null();
            ensure!(is_schedulable, "{} is cordoned", objects::name(&node));
        }
        Ok(())
    }

    fn edit_live(&self) -> Result<()> {
        self.write_file("2")?;
        self.settle()?;
        self.all_have("/etc/a", "2")?;

        for RealNode { machine, .. } in &self.nodes {
            ensure!(machine.boots() == 2, "{} has rebooted", machine.name);
        }
        ensure!(self.api.list("jobs")?.is_empty(), "a Job is left");
        Ok(())
    }

    /// Each Job prints its turn. The check fails for the second of two edits.
    fn steer_with_jobs(&self) -> Result<()> {
        const PRINT: &str = "echo $LAMINATE_POOL $LAMINATE_NODE $LAMINATE_REVISION";
        let good = self.revision()?.as_u64().unwrap_or_default() + 1;
        let bad = good + 1;

        let image = self.registry.reference("pause");
        let check = format!("{PRINT}; [ $LAMINATE_REVISION != {bad} ]");
        self.plane.apply(objects::cron_job(
            "prepare",
            &image,
            &format!("{PRINT}; sleep 2"),
        ))?;
        self.plane
            .apply(objects::cron_job("smoke", &image, &check))?;

        let job = |name: &str| json!([{"name": name, "job": {"cronJob": name}}]);
        let rollout = json!({"gates": job("prepare"), "checks": job("smoke")});
        let patch = json!({"spec": {"rollout": rollout}});
        self.api.patch("layeredpools", "worker", &patch)?;

        self.write_file("3")?;
        self.expect("InProgress", "is running")?;
        self.kill_leader()?;
        self.settle()?;

        for role in ["gate", "check"] {
            let selector = format!("app.kubernetes.io/component={role}");
            let jobs = self
                .kubectl(&["get", "jobs", "-o=name", "-l", &selector])
                .run()?;

            let logs = jobs.lines().map(|job| self.kubectl(&["logs", job]).run());
            let mut logs = logs.collect::<Result<Vec<String>>>()?;
            logs.sort();
            let expected = [1, 2].map(|node| format!("worker node-{node} {good}"));
            ensure!(logs == expected, "the Jobs of the {role} said {logs:?}");
        }

        self.write_file("4")?;
        self.expect("Degraded", "check smoke failed: Job check-smoke-")?;
        wait_until("the way back", || {
            let back = self
                .api
                .get("poolrevisions", &format!("worker-{}", bad + 1))?;
            Ok(back["status"]["outcome"] == "Succeeded")
        })?;
        self.all_have("/etc/a", "3")?;

        self.write_file("3")?;
        self.settle()
    }
}
