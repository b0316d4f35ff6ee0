//! Renders a pool's MachineConfigs, once for each state of them.
//!
//! A fault of the configs is remembered like a result, since it stands until they change.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::json;

use super::Job;
use crate::api::error::{ErrorKind, StepError};
use crate::api::machine_config::MachineConfig;
use crate::api::settings::Settings;
use crate::build::render::{Prepared, Renderer, input_of};
use crate::cluster::sealing::ClusterKey;
use crate::config::Input;
use crate::controller::errors;
use crate::plan::inputs;

type Rendering = Result<Arc<Prepared>, StepError>;

pub struct Renders {
    renderer: Renderer,
    /// The last, after all that it depends on.
    last: Option<(String, Rendering)>,
}

impl Renders {
    pub fn new(settings: &Settings) -> Self {
        Self {
            renderer: Renderer::new(settings.remote_sources.clone()),
            last: None,
        }
    }

    /// `fingerprint` is that of the pool's share of the `configs`.
    pub(super) async fn of(
        &mut self,
        job: &Job<'_>,
        key: &ClusterKey,
        configs: &[Arc<MachineConfig>],
        fingerprint: &str,
    ) -> Rendering {
        let inputs = json!([fingerprint, job.layered.spec.secret_paths, job.mode]).to_string();
        if let Some((known, rendering)) = &self.last
            && *known == inputs
        {
            return rendering.clone();
        }

        let rendering = self.render(job, key, configs).await;

        let may_pass = rendering
            .as_ref()
            .is_err_and(|error| error.kind != ErrorKind::Config);
        if !may_pass {
            self.last = Some((inputs, rendering.clone()));
        }
        rendering
    }

    async fn render(
        &self,
        job: &Job<'_>,
        key: &ClusterKey,
        configs: &[Arc<MachineConfig>],
    ) -> Rendering {
        let name = job.pool.name_any();

        let configs = inputs::for_image(job.pool, job.mode, configs.to_vec());
        let inputs: Vec<Input> = configs.iter().map(|config| input_of(config)).collect();

        let prepared = self
            .renderer
            .prepare(&name, &job.layered.spec, &inputs, key)
            .await;
        let mut prepared = prepared.map_err(|error| errors::of_render(&error))?;
        prepared
            .warnings
            .extend(inputs::warning_of_none(&name, job.mode, &configs));

        Ok(Arc::new(prepared))
    }
}
