//! What a pool or one of its nodes is waiting for.
//!
//! A pool's wait becomes its `InProgress` condition, and a node's becomes its message in the
//! LayeredPool's status. A wait says why nothing moves. What is wrong, and sets `Degraded`, is a
//! [`Fault`](super::fault::Fault); a pool may have both.
//!
//! To add one, add a variant, give it a `reason` and its words below, and return it from the
//! decision that waits. `priority` and `is_news` have defaults that suit a node's wait for its
//! turn. Reasons are read by scripts, so a released one never changes. `docs/troubleshoot.md` lists
//! them.

use std::fmt;

use jiff::Timestamp;

use super::count;
use super::reference::ImageRef;

/// The reason that the metric `laminate_pool_drain_blocked` follows.
pub const DRAIN_BLOCKED: &str = "DrainBlocked";
pub const HELD: &str = "Held";
/// The reasons of a pool whose image is not yet that of its inputs.
pub const MAKING_IMAGE: [&str; 4] = ["Settling", "Building", "WaitingForBase", "Publishing"];

#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    // The pool's image.
    Settling,
    FirstImage,
    /// With what is missing, and how to supply it.
    Base(String),
    /// With what the Build is doing.
    Building(String),
    Publishing,

    // The pool as a whole.
    /// With why it is not known who changes nodes.
    Undecided(String),
    /// With the error of the last pass.
    Retrying(String),
    Mco {
        machine_config: String,
    },
    /// With why this mode cannot return the nodes to their original image.
    Restore(String),
    Progress {
        done: usize,
        total: usize,
    },
    Finishing {
        node: String,
    },
    NodeFailed {
        node: String,
        message: String,
    },

    // What stops every node.
    Paused,
    /// No node has staged the image yet.
    PausedDownloads,
    InvalidSettings(String),
    RevisionFailed,
    ImageMissing(ImageRef),
    OriginalImage {
        node: String,
    },
    /// With what the earlier pool has yet to do, or what is wrong with it.
    After {
        pool: String,
        why: String,
    },
    /// The target has finished, and a later edit is about to take its place.
    LaterEdit,
    /// The pool is leaving, and a check's Job is still owed for this Job.
    Undoing {
        job: String,
    },

    // One node's turn.
    Window {
        opens: Timestamp,
    },
    Canary,
    UnwellCanary {
        node: String,
    },
    Budget {
        limit: usize,
        used_by: String,
    },
    /// The node is down already, and so is outside the budget.
    OneAtATime {
        node: String,
    },
    Zone(Option<String>),
    ControlPlane {
        node: String,
    },
    ControllerGoesLast,
    /// An administrator has cordoned the node.
    SetAside,
    LiveLimit,
    LiveFailure {
        node: String,
    },
    Kubelet {
        node: String,
    },
    /// The node has not staged the target within `nodeTimeout`.
    Staging {
        node: String,
        message: String,
    },
    NewerDaemon {
        node: String,
    },
    Drain {
        node: String,
        obstacle: String,
    },
    Held {
        node: String,
        reason: String,
    },
    /// An earlier group of `order` has not finished.
    Order {
        node: String,
    },
    /// No node has passed with the edited NodeConfigs yet, and this one is trying them.
    OwnContentTrial {
        node: String,
    },
    OwnContentFailed {
        nodes: String,
    },

    // Gates and checks.
    AskingGates,
    Gate {
        gate: String,
        seen: String,
    },
    /// The node's turn has begun, with a gate's Job.
    Preparing {
        node: String,
        gate: String,
        doing: String,
    },
    Check {
        node: String,
        check: String,
        seen: String,
    },
    NoAnswer {
        probe: String,
        why: String,
    },
}

/// Which of several waits the pool shows: the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A node waits only for others, whose own waits say more.
    Behind,
    /// A node waits in line, as most do.
    Queue,
    NodeFailed,
    /// No further node will go.
    Stopped,
    /// Some node is in its turn.
    Moving,
    /// A node is in its turn, and a gate's Job or a check is under way.
    Probing,
    /// A node is in its turn, and cannot get on.
    Blocked,
}

impl Wait {
    /// The reason of the `InProgress` condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Settling => "Settling",
            Self::FirstImage | Self::Building(_) => "Building",
            Self::Base(_) => "WaitingForBase",
            Self::Publishing => "Publishing",
            Self::Undecided(_) => "Undecided",
            Self::Retrying(_) => "Retrying",
            Self::Mco { .. } => "WaitingForMco",
            Self::Restore(_) => "WaitingToRestore",
            Self::NodeFailed { .. } | Self::LiveFailure { .. } | Self::OwnContentFailed { .. } => {
                "NodeFailed"
            }
            Self::Paused | Self::PausedDownloads => "Paused",
            Self::InvalidSettings(_) => "InvalidSettings",
            Self::RevisionFailed => "Halted",
            Self::ImageMissing(_) => "ImageMissing",
            Self::Window { .. } => "OutsideWindow",
            Self::Canary | Self::UnwellCanary { .. } => "Soaking",
            Self::Budget { .. } | Self::OneAtATime { .. } => "WaitingForBudget",
            Self::Kubelet { .. } => "NodeNotReady",
            Self::NewerDaemon { .. } => "NewerDaemon",
            Self::Drain { .. } => DRAIN_BLOCKED,
            Self::After { .. } => "WaitingForPool",
            Self::Held { .. } => HELD,
            Self::Order { .. } => "WaitingForOrder",
            Self::Gate { .. } | Self::Preparing { .. } => "WaitingForGate",
            Self::Check { .. } | Self::Undoing { .. } => "Checking",
            Self::NoAnswer { .. } => "NoAnswer",
            Self::Progress { .. }
            | Self::Finishing { .. }
            | Self::OriginalImage { .. }
            | Self::Staging { .. }
            | Self::Zone(_)
            | Self::ControlPlane { .. }
            | Self::ControllerGoesLast
            | Self::SetAside
            | Self::AskingGates
            | Self::LaterEdit
            | Self::OwnContentTrial { .. }
            | Self::LiveLimit => "RollingOut",
        }
    }

    pub fn priority(&self) -> Priority {
        match self {
            Self::Drain { .. } | Self::NoAnswer { .. } => Priority::Blocked,
            Self::Preparing { .. } | Self::Check { .. } => Priority::Probing,
            Self::Progress { .. } => Priority::Moving,
            Self::RevisionFailed | Self::ImageMissing(_) => Priority::Stopped,
            Self::NodeFailed { .. } => Priority::NodeFailed,
            Self::Zone(_)
            | Self::ControllerGoesLast
            | Self::SetAside
            | Self::LiveLimit
            | Self::Order { .. }
            | Self::Held { .. }
            | Self::OwnContentTrial { .. }
            | Self::AskingGates => Priority::Behind,
            _ => Priority::Queue,
        }
    }

    /// Whether the node only waits in line, and so gets its turn as soon as others have had theirs.
    /// A gate counts, or each time that it closed would cost a write to every Node.
    pub fn is_in_line(&self) -> bool {
        matches!(
            self,
            Self::Budget { .. }
                | Self::OneAtATime { .. }
                | Self::Zone(_)
                | Self::ControlPlane { .. }
                | Self::ControllerGoesLast
                | Self::Order { .. }
                | Self::OwnContentTrial { .. }
                | Self::AskingGates
                | Self::Gate { .. }
                | Self::NoAnswer { .. }
        )
    }

    /// Whether its beginning is worth an event. The steps of every rollout are not.
    pub fn is_news(&self) -> bool {
        let is_routine = matches!(
            self,
            Self::Settling
                | Self::Publishing
                | Self::Retrying(_)
                | Self::Budget { .. }
                | Self::OneAtATime { .. }
                | Self::Order { .. }
                | Self::Preparing { .. }
                | Self::Check { .. }
        );

        !is_routine && self.reason() != "RollingOut"
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Base(why)
            | Self::Building(why)
            | Self::Undecided(why)
            | Self::Retrying(why)
            | Self::Restore(why)
            | Self::InvalidSettings(why) => f.write_str(why),
            Self::Settling => f.write_str("waiting for further edits"),
            Self::FirstImage => f.write_str("making the pool's first image"),
            Self::Publishing => f.write_str("making and pushing the image"),
            Self::Mco { machine_config } => write!(
                f,
                "the MCO rolls the image out, through MachineConfig {machine_config}"
            ),
            Self::Progress { done, total } => write!(f, "{done} of {} done", count(*total, "node")),
            Self::Finishing { node } => write!(f, "finishing {node}"),
            Self::NodeFailed { node, message } | Self::Staging { node, message } => {
                write!(f, "{node}: {message}")
            }
            Self::Paused => f.write_str("waiting, since the pool is paused"),
            Self::PausedDownloads => {
                f.write_str("nodes download, and get no turn during the pause")
            }
            Self::SetAside => f.write_str("waiting to go last, as someone has cordoned it"),
            Self::RevisionFailed => f.write_str("waiting, since the revision failed"),
            Self::ImageMissing(image) => write!(f, "waiting, since the registry has lost {image}"),
            Self::OriginalImage { node } => {
                write!(f, "waiting until {node} has its original image")
            }
            Self::Window { opens } => write!(f, "waiting for the maintenance window at {opens}"),
            Self::Canary => f.write_str("waiting for the canary to pass and soak"),
            Self::UnwellCanary { node } => write!(
                f,
                "waiting for the canary {node} to be healthy, and then to soak"
            ),
            Self::Budget { limit, used_by } => write!(
                f,
                "waiting for its turn: maxUnavailable is {limit}, used by {used_by}"
            ),
            Self::OneAtATime { node } => write!(
                f,
                "waiting for {node}: nodes that are down go one at a time"
            ),
            Self::Zone(zone) => write!(
                f,
                "waiting for zone {}",
                zone.as_deref().unwrap_or("(none)")
            ),
            Self::ControlPlane { node } => write!(f, "waiting for control-plane node {node}"),
            Self::ControllerGoesLast => {
                f.write_str("waiting to go last, as the controller runs here")
            }
            Self::LiveLimit => f.write_str("waiting for its turn"),
            Self::LiveFailure { node } => write!(f, "waiting, since the change failed on {node}"),
            Self::Kubelet { node } => write!(f, "waiting for the kubelet of {node} to report"),
            Self::NewerDaemon { node } => write!(
                f,
                "the daemon on {node} is newer than the controller; run `laminate install` to \
                 upgrade"
            ),
            Self::Drain { node, obstacle } => write!(f, "draining {node}: {obstacle}"),
            Self::After { pool, why } => write!(f, "waiting for pool {pool}: {why}"),
            Self::LaterEdit => f.write_str("taking up a later edit"),
            Self::Undoing { job } => write!(
                f,
                "starting the checks' Jobs that are owed for Job {job}; to go without them, \
                 delete it"
            ),
            Self::Held { node, reason } if reason.is_empty() => write!(f, "{node} is held"),
            Self::Held { node, reason } => write!(f, "{node} is held: {reason}"),
            Self::Order { node } => write!(f, "waiting for {node}, which is earlier in the order"),
            Self::OwnContentTrial { node } => {
                write!(f, "waiting for {node} to pass with its own content")
            }
            Self::OwnContentFailed { nodes } => write!(
                f,
                "waiting, since {nodes} failed with content of their own; correct that, or hold \
                 them"
            ),
            Self::AskingGates => f.write_str("asking the gates"),
            Self::Gate { gate, seen } => write!(f, "waiting for gate {gate}: {seen}"),
            Self::Preparing { node, gate, doing } => {
                write!(f, "preparing {node} for gate {gate}: {doing}")
            }
            Self::Check { node, check, seen } => {
                write!(f, "waiting for check {check} on {node}: {seen}")
            }
            Self::NoAnswer { probe, why } => write!(f, "waiting, as {probe} has no answer: {why}"),
        }
    }
}
