//! Upgrading laminate: what an earlier release recorded stays valid until the user changes an
//! input.

use anyhow::Result;
use laminate_e2e::{Lab, Run, wait_until};
use serde_json::{Value, json};

use crate::assert_has;

#[test]
fn a_recorded_image_is_kept_until_an_edit_or_a_rebuild_brings_the_correction() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.take_over(json!({}))?;
    let corrected = lab.history()?[0]["image"].clone();

    let earlier = pretend_an_earlier_release_made_it(&lab)?;
    let warning = lab.expect("ConfigWarnings", "a correction waits")?;
    assert_has(&warning, "laminate rebuild worker");
    assert_eq!(lab.history()?.len(), 1);
    let plans = lab
        .laminate(&["plan", "worker", "--detailed-exitcode", "-o", "json"])
        .json()?;
    assert_eq!(plans[0]["image"], earlier);

    edit(&lab, "2")?;
    assert!(!warns_of_a_correction(&lab)?);

    edit(&lab, "1")?;
    assert_eq!(lab.history()?[0]["image"], earlier);

    lab.laminate(&["rebuild", "worker", "--wait"]).run()?;
    let newest = lab.history()?.remove(0);
    assert_eq!(newest["image"], corrected);
    assert_eq!(newest["trigger"], "Retrigger");
    wait_until("the warning to go", || Ok(!warns_of_a_correction(&lab)?))
}

/// Makes the newest revision name an image that this release would not assemble from the same
/// inputs. Returns that image.
fn pretend_an_earlier_release_made_it(lab: &Lab) -> Result<Value> {
    let image = lab.history()?[0]["image"].as_str().unwrap().to_owned();
    let repository = image.split('@').next().unwrap();
    let earlier = lab
        .registry
        .crane(&["mutate", &image, "--label", "release=earlier"])
        .args(["--tag", &format!("{repository}:earlier")])
        .run()?;

    lab.controller.stop()?;
    let patch = json!({"spec": {"image": earlier}});
    lab.api.patch("poolrevisions", "worker-1", &patch)?;
    lab.controller.start()?;

    Ok(json!(earlier))
}

fn edit(lab: &Lab, text: &str) -> Result<()> {
    lab.write_files("50-a", &[("/etc/a", text)])?;
    lab.settle("worker")
}

fn warns_of_a_correction(lab: &Lab) -> Result<bool> {
    let pool = lab.api.get("layeredpools", "worker")?;
    let warnings = pool["status"]["warnings"].to_string();
    Ok(warnings.contains("correction"))
}
