//! The environment in which a person, or the tutorial's test, uses a lab from a shell.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Lab, Sandbox, tools};

impl Lab {
    /// The shell commands that enter the lab.
    pub fn exports(&self) -> Result<String> {
        let dir = self.sandbox.dir();
        let programs = link_programs(&self.sandbox)?;

        let variables = [
            ("KUBECONFIG", quoted(&self.plane.kubeconfig)),
            ("KUBECACHEDIR", quoted(&dir.join("home/.kube/cache"))),
            ("PATH", format!("{}:\"$PATH\"", quoted(&programs))),
            ("LAB_REGISTRY", self.registry.host.clone()),
            ("LAB_BASE", self.base.reference.clone()),
            ("LAB_NODES", quoted(&dir.join("nodes"))),
        ];

        let lines = variables.map(|(name, value)| format!("export {name}={value}\n"));
        Ok(lines.concat())
    }
}

/// Returns a directory with the programs that a user of the lab needs.
fn link_programs(sandbox: &Sandbox) -> Result<PathBuf> {
    let bin = sandbox.subdir("bin")?;

    for name in ["laminate", "kubectl-laminate"] {
        symlink(tools::laminate()?, bin.join(name))?;
    }
    for name in ["kubectl", "oc", "crane"] {
        symlink(tools::find(name)?, bin.join(name))?;
    }
    Ok(bin)
}

/// As one word for a shell.
fn quoted(path: &Path) -> String {
    let escaped = path.display().to_string().replace('\'', r"'\''");

    format!("'{escaped}'")
}
