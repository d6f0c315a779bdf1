//! A plan in memory: its last step, which holds those before it.

use std::sync::{Arc, Weak};

use super::operation::Operation;
use super::pin;
use crate::edit::Input;
use crate::tensor::Tensor;
use crate::tensor::content::{Content, ContentRef};
use crate::tensor::mapped::FunctionRef;

/// An edit can read a tensor this small as it is applied, such as an adapter's alpha.
const SMALL: u64 = 16 << 10;

/// The steps that made a value. `None` if it came from an open file or from bytes.
#[derive(Clone, Default)]
pub(crate) struct Plan(pub(super) Option<Arc<Node>>);

pub(super) struct Node {
    pub operation: Operation,
    pub inputs: Vec<Arc<Node>>,
    /// A digest of what the step's result depended on, from [`pin::of_step`].
    pub pin: Option<String>,
    /// The bytes of a literal. They are freed once no tensor uses them, however often a loop has
    /// assigned new ones.
    pub data: Option<Weak<dyn Content>>,
    _small_data: Option<ContentRef>,
    pub function: Option<FunctionRef>,
}

impl Plan {
    /// The plan of `result`, which `operation` has made of the values of `inputs`.
    pub fn of<'a>(
        result: &Input,
        operation: Operation,
        inputs: impl IntoIterator<Item = &'a Self>,
    ) -> Self {
        let inputs: Option<Vec<_>> = inputs.into_iter().map(|input| input.0.clone()).collect();
        let node = |inputs| {
            let pin = pin::of_step(result);
            let function = result.function().ok().cloned();
            Arc::new(Node { operation, inputs, pin, data: None, _small_data: None, function })
        };
        Self(inputs.map(node))
    }

    /// The plan of a tensor in memory that never changes.
    pub fn of_literal(tensor: &Tensor) -> Self {
        Self(Some(Arc::new(Node {
            operation: Operation::Literal(tensor.spec.clone()),
            inputs: Vec::new(),
            pin: None,
            data: Some(Arc::downgrade(&tensor.content)),
            _small_data: (tensor.nbytes() <= SMALL).then(|| tensor.content.clone()),
            function: None,
        })))
    }
}

// Drops iteratively, since recursion through a long plan would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let mut waiting = std::mem::take(&mut self.inputs);
        while let Some(input) = waiting.pop() {
            if let Some(mut node) = Arc::into_inner(input) {
                waiting.append(&mut node.inputs);
            }
        }
    }
}
