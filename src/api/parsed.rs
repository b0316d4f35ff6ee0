//! Reading objects that users edit, and that no schema checks in full.
//!
//! An object that cannot be read is not the same as one that is absent: it may still own nodes or
//! name secrets. So what can be read of it is kept, beside the problem.

use std::sync::Arc;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Debug, PartialEq)]
pub struct Parsed<T> {
    /// With a problem, only its metadata, its status and what its kind salvages can be believed.
    pub object: Arc<T>,
    /// It names the object and the field.
    pub problem: Option<String>,
}

impl<T> Parsed<T> {
    pub fn whole(object: T) -> Self {
        Self {
            object: Arc::new(object),
            problem: None,
        }
    }

    pub fn salvaged(object: T, problem: String) -> Self {
        Self {
            object: Arc::new(object),
            problem: Some(problem),
        }
    }
}

impl<T> Clone for Parsed<T> {
    fn clone(&self) -> Self {
        Self {
            object: Arc::clone(&self.object),
            problem: self.problem.clone(),
        }
    }
}

/// One top-level field of an object, such as `spec`. An absent one reads as null.
pub fn field<T: DeserializeOwned>(
    object: &DynamicObject,
    kind: &str,
    name: &str,
) -> Result<T, String> {
    let value: &Value = &object.data[name];

    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = format!("{name}.{}", error.path());
        let object = object.name_any();

        format!(
            "{kind} {object} cannot be read: {}: {}; correct that field",
            path.trim_end_matches('.'),
            error.inner()
        )
    })
}

/// As [`field`], for one that may be left out.
pub fn field_or_default<T: DeserializeOwned + Default>(
    object: &DynamicObject,
    kind: &str,
    name: &str,
) -> Result<T, String> {
    field::<Option<T>>(object, kind, name).map(Option::unwrap_or_default)
}

/// For `deserialize_with`: OpenShift sends null for what is empty.
pub fn or_empty<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
