//! `modules-load.d` and `modprobe.d`: a new module is loaded, and one that is loaded stays as it is.

use super::{Edit, is_name};
use crate::plan::disruption::conditions::Condition;
use crate::plan::disruption::rules::Rule;
use crate::plan::disruption::step::Step;

/// Of `modules-load.d`.
pub fn read_list(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    for line in edit.removed() {
        rule.unless
            .push(Condition::ModuleLoaded(module_name(line)?));
    }

    for line in edit.added() {
        let module = module_name(line)?;
        rule.unless.push(Condition::NoModule(module.clone()));
        rule.steps.push(Step::LoadModule(module));
    }
    Ok(())
}

/// modprobe reads its files each time, so they are in effect for any module that is yet to load.
pub fn read_settings(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    let added = edit.added().map(|line| (line, true));
    let removed = edit.removed().map(|line| (line, false));

    for (line, is_added) in added.chain(removed) {
        let module = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["blacklist" | "install", module, ..] if !is_added => {
                return Err(format!("a boot might now load {module}"));
            }
            [
                "blacklist" | "install" | "options" | "remove" | "softdep",
                module,
                ..,
            ] => module,
            _ => return Err(format!("a boot might load other modules for {line:?}")),
        };

        rule.unless
            .push(Condition::ModuleLoaded(module_name(module)?));
    }
    Ok(())
}

fn module_name(word: &str) -> Result<String, String> {
    if !is_name(word) {
        return Err(format!("{word:?} is not a module's name"));
    }

    Ok(word.to_owned())
}
