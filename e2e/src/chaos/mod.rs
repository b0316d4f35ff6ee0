//! `make chaos`: seeded faults on the real lab, with the invariants checked after each round.
//!
//! Most faults strike a rollout that an edit has just started. Some strike a pool at rest, where
//! anything that moves is the fault's doing. This module runs the rounds, `faults` and `deletions`
//! do the damage, and `invariants` says what must hold all the same.

mod deletions;
mod faults;
mod invariants;

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::deletions::Victim;
pub use self::faults::{FAULTS, Fault};
use self::invariants::Revisions;
use crate::proxy::{self, Verdict};
use crate::watch::{self, NodeWatch};
use crate::{Lab, Options, Random, Registry, Run, Sandbox, lock, objects, require, wait_for};

const FAULTS_PER_ROUND: usize = 6;
/// Of this many faults of a kind, one strikes a pool at rest.
const REST_EVERY: usize = 6;
/// Faults are spread over this much of a rollout.
const LONGEST_DELAY_MS: usize = 1200;

const CONFIG: &str = "50-chaos";
const LIVE_FILE: &str = "/etc/live";
/// It has no rule, so a change to it drains and reboots.
const COLD_FILE: &str = "/etc/cold";
/// laminate knows this one to be secret.
const KNOWN_SECRET_FILE: &str = "/var/lib/kubelet/config.json";
/// This one is secret only for as long as `spec.secretPaths` is not lost.
const NAMED_SECRET_FILE: &str = "/etc/named-secret";
const SECRET: &str = "planted-secret";

const CONTROLLER: &str = "laminate-controller";
const DAEMON: &str = "laminate-daemon";

struct Chaos {
    lab: Lab,
    /// Holds laminate's images, behind a proxy. The base is in the lab's own registry.
    registry: Registry,
    /// What goes wrong with that registry's next requests, one each.
    troubles: Arc<Mutex<Vec<Verdict>>>,
    random: Random,
    /// The objects still to be deleted while the controller is down, before any is deleted again.
    victims: Vec<Victim>,
    /// How often the live files, and the cold one, have been edited.
    live_edits: usize,
    cold_edits: usize,
    /// While this is set, an edit changes nothing.
    is_at_rest: bool,
    nodes: NodeWatch,
    revisions: Arc<Mutex<Revisions>>,
}

#[derive(Clone, Copy, Debug)]
struct Strike {
    fault: Fault,
    is_at_rest: bool,
}

/// Injects `count` faults, each kind in turn in a shuffled order. Returns how many.
pub fn run(seed: u64, count: usize, say: &dyn Fn(&str)) -> Result<usize> {
    let mut chaos = Chaos::start(seed)?;
    let strikes = schedule(&mut chaos.random, count);

    let mut injected = 0;
    for round in strikes.chunks(FAULTS_PER_ROUND) {
        let names: Vec<String> = round.iter().map(Strike::name).collect();
        let names = names.join(", ");

        let outcome = chaos.play(round);
        let outcome = chaos.lab.conclude(outcome);
        outcome.with_context(|| format!("seed {seed}, in: {names}\n{}", chaos.lab.logs()))?;

        injected += round.len();
        say(&format!(
            "{injected} faults, all invariants hold; last: {names}"
        ));
    }

    let outcome = chaos.check_hosts_catch_up();
    chaos.lab.conclude(outcome)?;
    Ok(injected)
}

fn schedule(random: &mut Random, count: usize) -> Vec<Strike> {
    let mut strikes = Vec::new();
    let mut deck = Vec::new();

    for number in 0..count {
        if deck.is_empty() {
            deck = FAULTS.to_vec();
        }

        let fault = random.take(&mut deck);
        let decks_dealt = number / FAULTS.len();
        let is_at_rest = (decks_dealt + fault as usize).is_multiple_of(REST_EVERY);
        strikes.push(Strike { fault, is_at_rest });
    }

    // The pool is at rest when a round begins, so these need not wait for it.
    for round in strikes.chunks_mut(FAULTS_PER_ROUND) {
        round.sort_by_key(|strike| !strike.is_at_rest);
    }
    strikes
}

impl Strike {
    fn name(&self) -> String {
        let when = if self.is_at_rest { " at rest" } else { "" };

        format!("{:?}{when}", self.fault)
    }
}

impl Chaos {
    fn start(seed: u64) -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let registry = Registry::start_in(&sandbox, &json!({}))?;

        let troubles: Arc<Mutex<Vec<Verdict>>> = Arc::default();
        let pending = Arc::clone(&troubles);
        let judge = move |_: &str| lock(&pending).pop().unwrap_or(Verdict::Pass);
        let front = proxy::start(&sandbox, &registry.host, judge)?;

        let lab = Lab::start(Options {
            relayed_accounts: &[CONTROLLER, DAEMON],
            settings: json!({"registry": {"repository": format!("{front}/laminate")}}),
            sandbox: Some(sandbox),
            ..Options::default()
        })?;

        let mut chaos = Self {
            nodes: NodeWatch::start(&lab.api),
            revisions: watch::observe(&lab.api, "poolrevisions"),
            lab,
            registry,
            troubles,
            random: Random(seed),
            victims: Vec::new(),
            live_edits: 0,
            cold_edits: 0,
            is_at_rest: false,
        };
        chaos.edit()?;
        chaos.lab.take_over(json!({
            "disruption": objects::no_action_for(LIVE_FILE),
            "secretPaths": [NAMED_SECRET_FILE],
            "retention": {"revisions": 5},
        }))?;
        Ok(chaos)
    }

    fn play(&mut self, round: &[Strike]) -> Result<()> {
        for strike in round {
            let outcome = if strike.is_at_rest {
                self.strike_at_rest(strike.fault)
            } else {
                self.strike_rollout(strike.fault)
            };
            outcome.with_context(|| strike.name())?;
        }

        self.converge()?;
        self.check_invariants()
    }

    fn strike_rollout(&mut self, fault: Fault) -> Result<()> {
        self.edit()?;

        // Not a wait for anything: it spreads the faults over the steps of a rollout.
        let delay = self.random.below(LONGEST_DELAY_MS);
        thread::sleep(Duration::from_millis(delay as u64));

        self.inject(fault)
    }

    fn strike_at_rest(&mut self, fault: Fault) -> Result<()> {
        let before = self.snapshot()?;

        self.is_at_rest = true;
        self.inject(fault)?;
        self.is_at_rest = false;

        self.force_pass()?;
        self.converge()?;
        self.check_nothing_moved(&before)
    }

    /// A third of the edits need a reboot.
    fn edit(&mut self) -> Result<()> {
        if self.random.one_in(3) {
            self.edit_cold_file()
        } else {
            self.edit_live_files()
        }
    }

    fn edit_live_files(&mut self) -> Result<()> {
        self.live_edits += usize::from(!self.is_at_rest);
        self.declare_files()
    }

    fn edit_cold_file(&mut self) -> Result<()> {
        self.cold_edits += usize::from(!self.is_at_rest);
        self.declare_files()
    }

    fn declare_files(&self) -> Result<()> {
        let files = self.files();
        let files = files.each_ref().map(|(path, text)| (*path, text.as_str()));

        wait_for("the API server", || self.lab.write_files(CONFIG, &files))
    }

    /// What is declared now, by path.
    fn files(&self) -> [(&'static str, String); 4] {
        let live = self.live_edits;
        let cold = self.cold_edits;

        [
            (LIVE_FILE, live.to_string()),
            (COLD_FILE, cold.to_string()),
            (KNOWN_SECRET_FILE, format!("{SECRET}{live}")),
            (NAMED_SECRET_FILE, format!("{SECRET}{cold}")),
        ]
    }

    /// Changes a setting that is no input of the image. A status that is current after this was
    /// worked out after the fault, and is not one left over from before it.
    fn force_pass(&self) -> Result<()> {
        wait_for("the API server", || {
            let pool = self.lab.api.get("layeredpools", "worker")?;
            let is_five = pool["spec"]["retention"]["revisions"] == 5;

            let revisions = if is_five { 6 } else { 5 };
            let spec = json!({"retention": {"revisions": revisions}});
            self.lab.configure(spec)
        })
    }

    /// Once the faults stop, the pool comes to rest with no human step.
    fn converge(&self) -> Result<()> {
        for account in [CONTROLLER, DAEMON] {
            let relay = self.lab.plane.relay(account)?;
            wait_for(&format!("{account} to give up its call"), || {
                require(!relay.has_waiting_client(), "it still waits")
            })?;
        }

        wait_for("the pool to converge", || {
            let args = ["status", "worker", "--wait", "--timeout", "60s"];
            self.lab.laminate(&args).run()
        })?;

        lock(&self.troubles).clear();
        Ok(())
    }

    /// Waits until the controller's present process has got as far as serving a pool.
    fn wait_for_leader(&self) -> Result<()> {
        wait_for("a leader", || {
            let metrics = crate::scrape(&self.lab.metrics)?;
            ensure!(metrics.contains("laminate_pool_nodes{"), "none leads");

            let pool = self.lab.api.get("layeredpools", "worker")?;
            let is_observed = pool["status"]["observedInputs"].is_string();
            require(is_observed, "it has not seen the LayeredPool")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_run_has_each_kind_twelve_times_and_twice_at_rest() {
        let strikes = schedule(&mut Random(1), 216);

        for fault in FAULTS {
            let of_kind = || strikes.iter().filter(|strike| strike.fault == fault);
            let at_rest = of_kind().filter(|strike| strike.is_at_rest);

            assert_eq!(of_kind().count(), 12, "{fault:?}");
            assert_eq!(at_rest.count(), 2, "{fault:?}");
        }
    }
}
