//! The single files at a root: `index.json`, `metadata.json` and the daemon's own.

use std::sync::{Arc, OnceLock};

use super::node::Node;
use super::subtree::{Attributes, Subtree};
use super::view::View;
use crate::checkpoint::Checkpoint;
use crate::container::{listed_file, listed_path};
use crate::error::{Error, Result};
use crate::format::names;
use crate::format::tree_index::{self, ListedTensor};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// How many entries of an index are rendered at a time. The whole text can be larger than the
/// daemon may be.
const PAGE: usize = 256;

/// A file that is made when it is first looked at.
pub(super) struct Document {
    view: Arc<View>,
    make: fn(&View) -> Result<ContentRef>,
    made: Arc<OnceLock<Result<ContentRef>>>,
}

impl Document {
    pub fn index(view: Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self { view, make: |view| Ok(index(view.checkpoint()?)), made: Arc::default() })
    }

    pub fn metadata(view: Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self { view, make: View::metadata, made: Arc::default() })
    }

    /// A file whose content is supplied through `made`. It does not exist if none was supplied.
    pub fn given(view: Arc<View>, made: Arc<OnceLock<Result<ContentRef>>>) -> Box<dyn Subtree> {
        Box::new(Self { view, make: |_| Err(Error::not_found("only a mount has this file")), made })
    }
}

impl Subtree for Document {
    fn attributes(&self, node: &Node) -> Result<Attributes> {
        Ok(self.view.file(&self.content(node)?))
    }

    fn content(&self, _: &Node) -> Result<ContentRef> {
        self.made.get_or_init(|| (self.make)(&self.view)).clone()
    }
}

fn index(checkpoint: &Arc<Checkpoint>) -> ContentRef {
    let files = checkpoint.origin.files().iter();
    let head =
        tree_index::head(files.filter_map(|file| Some((listed_path(file)?, listed_file(file)?))));
    let pages = (0..checkpoint.tensors.len()).step_by(PAGE).map(|first| {
        let checkpoint = checkpoint.clone();
        content::rendered(move || page(&checkpoint, first))
    });
    let [head, tail] = [&*head, tree_index::TAIL].map(content::bytes);
    content::concat([head].into_iter().chain(pages).chain([tail]))
}

fn page(checkpoint: &Checkpoint, first: usize) -> String {
    let line = |(number, (name, tensor)): (usize, (&String, &Tensor))| {
        let extent = tensor.content.plain();
        let file = extent.as_ref().and_then(|run| listed_path(&run.blob)).map(str::to_owned);
        let url = extent.as_ref().and_then(|run| run.blob.url());
        let listed = ListedTensor {
            path: format!("tensors/{}", names::escape(name)),
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            nbytes: tensor.nbytes(),
            offset: extent.filter(|_| file.is_some() || url.is_some()).map(|run| run.offset),
            file,
            url,
        };
        tree_index::tensor(number, name, &listed)
    };
    (first..first + PAGE).zip(&checkpoint.tensors.as_slice()[first..]).map(line).collect()
}
