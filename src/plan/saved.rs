//! A plan as bytes: one line of JSON, and then the data of its literals.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::node::{Node, Plan};
use super::operation::Operation;
use super::pin;
use crate::edit::Input;
use crate::error::{Error, Result};
use crate::format::dtype::Spec;
use crate::storage;
use crate::tensor::Tensor;
use crate::tensor::content::{self, Content, ContentRef, Visitor};
use crate::tensor::mapped::FunctionRef;
use crate::text::shown;

const VERSION: u32 = 1;

/// Whether a saved plan has the passwords and signatures of its URLs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Secrets {
    Kept,
    Removed,
}

#[derive(Serialize, Deserialize)]
struct Outline {
    version: u32,
    /// The steps in topological order. The last gives the result.
    steps: Vec<SavedStep>,
    pin: String,
}

#[derive(Serialize, Deserialize)]
struct SavedStep {
    operation: Operation,
    /// The indexes of the earlier steps that are its inputs.
    inputs: Vec<usize>,
    pin: Option<String>,
    /// Where the bytes of a literal start in the data, unless the result does not use them.
    offset: Option<u64>,
}

impl Plan {
    /// The bytes from which [`SavedPlan`] makes `result` again. They leave out the steps of `base`,
    /// whose result a replay is given, as it is given the functions that this returns.
    pub fn save(
        &self,
        result: &Input,
        base: &Self,
        secrets: Secrets,
    ) -> Result<(ContentRef, Vec<FunctionRef>)> {
        let last = self.0.as_ref().ok_or_else(|| {
            Error::invalid("it comes from an open file, which no other process can open")
                .with_hint("open the checkpoint by its path, or save it first")
        })?;
        let mut numbers = HashMap::new();
        let mut steps = Vec::new();
        let mut literals = Vec::new();
        let mut functions = Vec::new();
        let mut length = 0;
        if let Some(base) = &base.0 {
            steps.push(SavedStep {
                operation: Operation::Base,
                inputs: Vec::new(),
                pin: None,
                offset: None,
            });
            numbers.insert(Arc::as_ptr(base), 0);
        }
        let mut waiting = vec![last];
        while let Some(&node) = waiting.last() {
            let is_new = |node: &&Arc<Node>| !numbers.contains_key(&Arc::as_ptr(node));
            let before = waiting.len();
            waiting.extend(node.inputs.iter().rev().filter(is_new));
            if waiting.len() > before {
                continue;
            }
            let Some(node) = waiting.pop().filter(is_new) else { continue };
            let data = node.data.as_ref().and_then(std::sync::Weak::upgrade);
            steps.push(SavedStep {
                operation: with_secrets(&node.operation, secrets),
                inputs: node.inputs.iter().map(|input| numbers[&Arc::as_ptr(input)]).collect(),
                pin: node.pin.clone(),
                offset: data.is_some().then_some(length),
            });
            numbers.insert(Arc::as_ptr(node), steps.len() - 1);
            length += data.as_ref().map_or(0, |data| data.len());
            literals.extend(data);
            functions.extend(node.function.clone());
        }
        let outline = Outline { version: VERSION, steps, pin: pin::of_result(result)? };
        let mut line = serde_json::to_vec(&outline).unwrap_or_default();
        line.push(b'\n');
        Ok((content::concat([content::bytes(line)].into_iter().chain(literals)), functions))
    }
}

fn with_secrets(operation: &Operation, secrets: Secrets) -> Operation {
    let mut operation = operation.clone();
    if let (Operation::Open { sources, .. }, Secrets::Removed) = (&mut operation, secrets) {
        for source in sources {
            *source = storage::without_secrets(source.as_ref()).into_owned().into();
        }
    }
    operation
}

pub(crate) struct SavedPlan {
    outline: Outline,
    data: ContentRef,
}

impl SavedPlan {
    pub fn parse(mut bytes: Vec<u8>) -> Result<Self> {
        let end = bytes.iter().position(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
        let outline = serde_json::from_slice::<Outline>(&bytes[..end]).ok();
        let outline = outline.filter(|outline| outline.version == VERSION).ok_or_else(damaged)?;
        bytes.drain(..end);
        Ok(Self { outline, data: content::bytes(bytes) })
    }

    /// The sources that the plan's first step opens.
    pub fn sources(&self) -> Vec<PathBuf> {
        self.outline.steps.first().map(|step| sources_of(&step.operation)).unwrap_or_default()
    }

    /// Replays the plan, and fails if any file or config has changed since it was made.
    pub fn replay(
        &self,
        base: Option<&(Input, Plan)>,
        functions: Vec<FunctionRef>,
    ) -> Result<(Input, Plan)> {
        let mut functions = functions.into_iter().map(Input::Function);
        let steps = &self.outline.steps;
        let uses = steps
            .iter()
            .zip(0..)
            .flat_map(|(step, user)| step.inputs.iter().zip(std::iter::repeat(user)));
        let last_users: HashMap<_, usize> = uses.collect();
        let mut results = HashMap::<usize, (Input, Plan)>::new();
        for (number, step) in steps.iter().enumerate() {
            let inputs = step.inputs.iter().map(|input| results.get(input).cloned());
            let inputs: Option<(Vec<_>, Vec<_>)> = inputs.collect();
            let (values, plans) = inputs.ok_or_else(damaged)?;
            let result = match step.operation {
                Operation::Base => base.ok_or_else(damaged)?.clone(),
                Operation::Function => {
                    self.take(step, &[functions.next().ok_or_else(damaged)?], &[])?
                }
                _ => self.take(step, &values, &plans)?,
            };
            results.insert(number, result);
            for input in step.inputs.iter().filter(|input| last_users[input] == number) {
                results.remove(input);
            }
        }
        let (result, plan) = results.remove(&steps.len().wrapping_sub(1)).ok_or_else(damaged)?;
        if pin::of_result(&result)? != self.outline.pin {
            return Err(changed(&[]));
        }
        Ok((result, plan))
    }

    fn take(&self, step: &SavedStep, inputs: &[Input], plans: &[Plan]) -> Result<(Input, Plan)> {
        if let Operation::Literal(spec) = &step.operation {
            let tensor = self.literal(spec, step.offset)?;
            // A literal whose bytes were left out is left out when this plan is saved again.
            let saved = if step.offset.is_some() { &tensor } else { &self.literal(spec, None)? };
            let plan = Plan::of_literal(saved);
            return Ok((Input::Tensor(tensor), plan));
        }
        let (result, _) = step.operation.run(inputs)?;
        if pin::of_step(&result) != step.pin {
            return Err(changed(&sources_of(&step.operation)));
        }
        let plan = Plan::of(&result, step.operation.clone(), plans);
        Ok((result, plan))
    }

    fn literal(&self, spec: &Spec, offset: Option<u64>) -> Result<Tensor> {
        let length = spec.nbytes().ok_or_else(damaged)?;
        let content = match offset {
            Some(offset) => {
                self.data.check_range(offset, length as usize).map_err(|_| damaged())?;
                content::range(&self.data, offset, length)
            }
            None => Arc::new(Unused(length)),
        };
        Ok(Tensor { spec: spec.clone(), content })
    }
}

fn sources_of(operation: &Operation) -> Vec<PathBuf> {
    match operation {
        Operation::Open { sources, .. } => sources.iter().map(PathBuf::from).collect(),
        _ => Vec::new(),
    }
}

fn damaged() -> Error {
    Error::invalid("the pickled checkpoint is damaged, or is from another version of safetfs")
        .with_hint("install the same version in both processes")
}

fn changed(sources: &[PathBuf]) -> Error {
    let names = sources.iter().map(|source| shown(&storage::without_secrets(source)));
    let what = match names.collect::<Vec<_>>().join(", ") {
        names if names.is_empty() => "a file or a config that it is made from".to_owned(),
        names => names,
    };
    Error::invalid(format!("{what} has changed since the checkpoint was opened"))
        .with_hint("open it again, and make its edits anew; to keep a result for later, save it")
}

/// Stands for a literal of this length that a later step replaces or drops.
struct Unused(u64);

impl Content for Unused {
    fn len(&self) -> u64 {
        self.0
    }

    fn read_at(&self, _: u64, _: &mut [u8]) -> Result<()> {
        Err(Error::invalid("an array that was assigned and then dropped is needed again")
            .with_hint("save the checkpoint, and open that"))
    }

    fn visit_inputs(&self, _: u64, _: u64, _: &mut dyn Visitor) {}
}
