//! Whether a pool takes the image that this release assembles, or keeps the one on record.
//!
//! An image stays valid until the user changes an input, whichever release made it. So where this
//! release would assemble other bytes from the same inputs, the recorded image is kept, and a
//! warning says that a correction waits.

use crate::api::reference::ImageRef;

/// What this release makes of the inputs: an image, or why it refuses them.
pub type Fresh<'a> = Result<&'a ImageRef, String>;

/// The recorded image, if it is to be kept in place of the fresh one, with the warning for that.
pub fn to_keep<'a>(
    pool: &str,
    recorded: Option<&'a ImageRef>,
    fresh: Fresh<'_>,
    is_rebuilt: bool,
) -> Option<(&'a ImageRef, String)> {
    let recorded = recorded?;
    if is_rebuilt {
        return None;
    }

    let warning = match fresh {
        Ok(image) if image == recorded => return None,
        Ok(_) => format!(
            "an earlier release made this image, and a correction waits; it arrives with the next \
             edit, or with `laminate rebuild {pool}`"
        ),
        Err(why) => {
            format!("an earlier release made this image, and the next edit will be refused: {why}")
        }
    };

    Some((recorded, warning))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recorded_image_is_kept_even_where_this_release_refuses_its_inputs_until_a_rebuild() {
        let [recorded, other] = [1, 2].map(ImageRef::numbered);
        let is_kept =
            |fresh, is_rebuilt| to_keep("worker", Some(&recorded), fresh, is_rebuilt).is_some();

        assert!(is_kept(Ok(&other), false));
        assert!(is_kept(Err("no kernel".into()), false));
        assert!(!is_kept(Ok(&recorded), false));
        assert!(!is_kept(Ok(&other), true));
    }
}
