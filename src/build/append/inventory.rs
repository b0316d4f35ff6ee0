//! An image's packages, and what a move between two images changes and downloads.
//!
//! The packages are in the facts of the layers beneath the config layer. So an image that was
//! appended to here, or whose facts are in the registry, is not downloaded.

use anyhow::{Context, Result};

use super::lower::keep_architectures;
use super::{Appender, Assembled};
use crate::api::describe;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::image::manifest::{Descriptor, Image, own_architecture};
use crate::image::packages::{self, Installed, Unknown};
use crate::plan::packages::{Update, download_bytes};

/// An image's platforms.
pub struct Platforms {
    /// Where the layers beneath their config layers are.
    name: Name,
    pub images: Vec<Image>,
}

impl Platforms {
    pub fn architectures(&self) -> Vec<String> {
        self.images.iter().map(Image::architecture).collect()
    }

    pub fn of_architecture(&self, architecture: &str) -> Option<&Image> {
        let mut images = self.images.iter();

        images.find(|image| image.architecture() == architecture)
    }

    /// This machine's, or else the first.
    pub fn usual(&self) -> Result<&Image> {
        let own = self.of_architecture(own_architecture());

        own.or(self.images.first()).context("the index is empty")
    }

    /// One of each, and of one architecture if they share any.
    fn pair_with<'a>(&'a self, other: &'a Self) -> Result<(&'a Image, &'a Image)> {
        let usual = self.usual()?;

        for image in [usual].into_iter().chain(&self.images) {
            if let Some(theirs) = other.of_architecture(&image.architecture()) {
                return Ok((image, theirs));
            }
        }
        Ok((usual, other.usual()?))
    }
}

impl Assembled {
    pub fn platforms(&self) -> Platforms {
        Platforms {
            name: Name::from(&self.lower),
            images: self.images.iter().map(|(image, _)| image.clone()).collect(),
        }
    }
}

impl Appender {
    pub async fn platforms(&self, image: &ImageRef) -> Result<Platforms> {
        self.platforms_of(image, &[]).await
    }

    /// With only these architectures, or with all if it has none of them.
    async fn platforms_of(&self, image: &ImageRef, architectures: &[String]) -> Result<Platforms> {
        let (_, mut images) = self.images(image).await?;
        keep_architectures(&mut images, architectures);

        Ok(Platforms {
            name: image.into(),
            images: images.into_iter().map(|(_, image)| image).collect(),
        })
    }

    /// `image` is one of `platforms`.
    pub async fn installed(
        &self,
        platforms: &Platforms,
        image: &Image,
    ) -> Result<Installed, Unknown> {
        let facts = async { self.facts(&platforms.name, &layers_beneath(image)?).await };

        match facts.await {
            Ok(facts) => packages::installed(&facts),
            Err(error) => Err(Unknown(describe(&error))),
        }
    }

    /// From a pool's image, if it has one, to one on `base`. That is `None` until a container build
    /// has run, and then only the bases can be compared.
    pub async fn revision_update(
        &self,
        old: Option<&BuiltImage>,
        base: Option<&ImageRef>,
        new: Option<&Platforms>,
    ) -> Update {
        match (old, new) {
            (Some(old), Some(new)) => return self.update(&old.image, new).await,
            (None, Some(new)) => return self.first_update(base, new).await,
            (_, None) => {}
        }

        match old.zip(base) {
            Some((old, base)) if old.base.as_ref() != Some(base) => {
                self.base_update(old, base).await
            }
            _ => Update::unknown("a container build has yet to run"),
        }
    }

    /// For a node that runs `old`.
    async fn update(&self, old: &ImageRef, new: &Platforms) -> Update {
        let update = async { self.compare(&self.platforms(old).await?, new).await };

        update.await.unwrap_or_else(Update::failed)
    }

    /// For a pool's first image. The packages are compared with the base's, and a node downloads
    /// all of it.
    async fn first_update(&self, base: Option<&ImageRef>, new: &Platforms) -> Update {
        let update = match base {
            Some(base) => self.update(base, new).await,
            None => Update::unknown("there is no earlier image to compare with"),
        };
        let layers = new.usual().and_then(|image| image.manifest.layers());

        Update {
            download_bytes: layers.ok().map(|layers| download_bytes(&[], &layers)),
            ..update
        }
    }

    /// For a node that runs `built`, and in its architectures. An image built elsewhere is its own
    /// base.
    pub async fn base_update(&self, built: &BuiltImage, new: &ImageRef) -> Update {
        let old = built.base.as_ref().unwrap_or(&built.image);

        let update = async {
            let architectures = self.platforms(&built.image).await?.architectures();
            let old = self.platforms_of(old, &architectures).await?;
            let new = self.platforms_of(new, &architectures).await?;

            self.compare(&old, &new).await
        };

        Update {
            is_of_bases: true,
            ..update.await.unwrap_or_else(Update::failed)
        }
    }

    /// For a node that has the layers of `old`.
    pub async fn compare(&self, old: &Platforms, new: &Platforms) -> Result<Update> {
        let (to, from) = new.pair_with(old)?;

        let update = if layers_beneath(from)? == layers_beneath(to)? {
            Update::of_same_packages()
        } else {
            let before = self.installed(old, from).await;
            let after = self.installed(new, to).await;
            Update::between(&before, &after)
        };

        let bytes = download_bytes(&from.manifest.layers()?, &to.manifest.layers()?);
        Ok(Update {
            download_bytes: Some(bytes),
            ..update
        })
    }
}

/// All but the config layer, if the image has one.
fn layers_beneath(image: &Image) -> Result<Vec<Descriptor>> {
    let mut layers = image.manifest.layers()?;
    if image.config_layer()?.is_some() {
        layers.pop();
    }

    Ok(layers)
}
