//! What an earlier release recorded stays valid until the user changes an input.

use anyhow::Result;
use laminate_e2e::{Lab, Run, wait_until};
use serde_json::{Value, json};

use crate::assert_has;

/// Makes the newest revision name an image that this release would not assemble from the same inputs.
fn pretend_an_earlier_release_made_it(lab: &Lab) -> Result<Value> {
    let image = lab.history()?[0]["image"].as_str().unwrap().to_owned();
    let tag = format!("{}:earlier", image.split('@').next().unwrap());
    let earlier = json!(
        lab.registry
            .crane(&[
                "mutate",
                &image,
                "--label",
                "release=earlier",
                "--tag",
                &tag
            ])
            .run()?
    );

    lab.controller.stop()?;
    lab.api.patch(
        "poolrevisions",
        "worker-1",
        &json!({"spec": {"image": earlier}}),
    )?;
    lab.controller.start()?;

    Ok(earlier)
}

#[test]
fn a_recorded_image_is_kept_until_an_edit_or_a_rebuild_brings_the_correction() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    let edit = |text: &str| {
        lab.write_files("50-a", &[("/etc/a", text)])
            .and_then(|()| lab.settle("worker"))
    };
    let warnings =
        || anyhow::Ok(lab.api.get("layeredpools", "worker")?["status"]["warnings"].to_string());
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.take_over(json!({}))?;
    let corrected = lab.history()?[0]["image"].clone();

    let earlier = pretend_an_earlier_release_made_it(&lab)?;
    assert_has(
        &lab.expect("ConfigWarnings", "a correction waits")?,
        "laminate rebuild worker",
    );
    assert_eq!(lab.history()?.len(), 1);
    assert_eq!(
        lab.laminate(&["plan", "worker", "--detailed-exitcode", "-o", "json"])
            .json()?[0]["image"],
        earlier
    );

    edit("2")?;
    assert!(!warnings()?.contains("correction"));

    edit("1")?;
    assert_eq!(lab.history()?[0]["image"], earlier);

    lab.laminate(&["rebuild", "worker", "--wait"]).run()?;
    let newest = lab.history()?.remove(0);
    assert_eq!(
        (&newest["image"], &newest["trigger"]),
        (&corrected, &json!("Retrigger"))
    );
    wait_until("the warning to go", || {
        Ok(!warnings()?.contains("correction"))
    })
}
