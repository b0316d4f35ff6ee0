//! Renders a pool's MachineConfigs, once for each state of them.
//!
//! A fault of the configs is remembered like a result, since it stands until they change.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::json;

use crate::api::error::{ErrorKind, StepError};
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::ImageMode;
use crate::api::settings::Settings;
use crate::build::render::{Prepared, Renderer, input_of};
use crate::config::Input;
use crate::controller::context::Context;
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

    /// `configs` is the fingerprint of the pool's MachineConfigs.
    pub async fn of(
        &mut self,
        context: &Context,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        mode: ImageMode,
        configs: &str,
    ) -> Rendering {
        let key = json!([configs, layered.spec.secret_paths, mode]).to_string();
        if let Some((known, rendering)) = &self.last
            && *known == key
        {
            return rendering.clone();
        }

        let rendering = self.render(context, pool, layered, mode).await;

        let may_pass = rendering
            .as_ref()
            .is_err_and(|error| error.kind != ErrorKind::Config);
        if !may_pass {
            self.last = Some((key, rendering.clone()));
        }
        rendering
    }

    async fn render(
        &self,
        context: &Context,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        mode: ImageMode,
    ) -> Rendering {
        let name = pool.name_any();
        let key = context
            .key()
            .ok_or(ErrorKind::Refused.error("there is no cluster key"))?;

        let configs = inputs::for_image(pool, mode, context.caches.configs.all());
        let inputs: Vec<Input> = configs.iter().map(|config| input_of(config)).collect();

        let prepared = self
            .renderer
            .prepare(&name, &layered.spec, &inputs, &key)
            .await;
        let mut prepared = prepared.map_err(|error| errors::of_render(&error))?;
        prepared
            .warnings
            .extend(inputs::warning_of_none(&name, mode, &configs));

        Ok(Arc::new(prepared))
    }
}
