//! A blob as a stream of pieces, checked against its digest and size on the way.
//!
//! `pull` reads layers through it, and `push` copies them between registries, so that no layer is
//! ever in memory whole.

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use reqwest::Response;
use sha2::{Digest, Sha256};

use super::Progress;
use super::response::{STALL_TIMEOUT, within};
use crate::api::describe;
use crate::image::manifest::Descriptor;

struct Download {
    /// Once the download has failed, why.
    response: Result<Response, String>,
    digest: String,
    size: u64,
    hasher: Sha256,
    received: u64,
    label: String,
    progress: Progress,
}

/// A blob's pieces, with progress. If it stalls or is not what its digest says, it ends in an
/// error, and gives that error again when asked once more.
pub fn verified(
    response: Response,
    blob: &Descriptor,
    doing: &str,
    progress: Progress,
) -> impl Stream<Item = std::io::Result<Bytes>> + Send + use<> {
    let hex = blob.digest.trim_start_matches("sha256:");
    let label = format!("{doing} layer {hex:.12}");
    progress(&label, 0, blob.size);

    let download = Download {
        response: Ok(response),
        digest: blob.digest.clone(),
        size: blob.size,
        hasher: Sha256::new(),
        received: 0,
        label,
        progress,
    };
    let pieces = stream::unfold(download, |mut download| async move {
        match download.next_piece().await {
            Ok(Some(piece)) => Some((Ok(piece), download)),
            Ok(None) => None,
            Err(fault) => {
                download.response = Err(fault.clone());
                Some((Err(std::io::Error::other(fault)), download))
            }
        }
    });

    // Readers ask again after the end, which a bare `unfold` does not survive.
    pieces.fuse()
}

impl Download {
    /// `None` at the end of a blob that has the right digest.
    async fn next_piece(&mut self) -> Result<Option<Bytes>, String> {
        match self.receive().await? {
            Some(piece) if self.received + piece.len() as u64 <= self.size => {
                self.hasher.update(&piece);
                self.received += piece.len() as u64;
                (self.progress)(&self.label, self.received, self.size);
                Ok(Some(piece))
            }
            None if self.received_digest() == self.digest => Ok(None),
            _ => Err("the registry sent other bytes than the digest names".to_owned()),
        }
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, String> {
        let response = self.response.as_mut().map_err(|fault| fault.clone())?;

        match within(STALL_TIMEOUT, response.chunk()).await {
            Ok(Ok(piece)) => Ok(piece),
            Ok(Err(error)) => Err(describe(&error.without_url().into())),
            Err(stalled) => Err(stalled.0),
        }
    }

    fn received_digest(&self) -> String {
        format!("sha256:{}", hex::encode(self.hasher.clone().finalize()))
    }
}
