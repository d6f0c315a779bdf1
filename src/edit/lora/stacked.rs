//! Adapters of parameters that are no layers of their own, above all a mixture's stacked experts.

use super::factors::{Factors, Module, down_and_up};
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::model::{LoadedNames, Place};
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

/// The order in which modules of experts define their parameters.
const ORDER: [&str; 4] = ["gate_up_proj", "gate_proj", "up_proj", "down_proj"];

/// The factors of each matrix in a stack.
pub(super) struct Stack {
    pub experts: Vec<Factors>,
    /// Whether the matrices are `[inputs, outputs]`. `None` if they are square, and so do not show it.
    pub is_transposed: Option<bool>,
}

impl Stack {
    pub fn shape(&self) -> Vec<u64> {
        let mut shape = self.experts[0].shape();
        if self.is_transposed == Some(true) {
            shape.reverse();
        }
        [vec![self.experts.len() as u64], shape].concat()
    }
}

/// The parameters of the module at `path` that PEFT's `target_parameters` picks. PEFT wraps the module
/// once for each, and saves no name, so they are given from the outermost wrapper inwards.
pub(super) fn parameters_of(
    path: &str,
    settings: &Settings,
    names: &LoadedNames<'_>,
) -> Result<Vec<String>> {
    let mut found: Vec<_> = settings.parameters_in(path).filter(|name| names.has(name)).collect();
    let position = |name: &String| ORDER.iter().position(|it| name.rsplit('.').next() == Some(it));
    found.sort_by_key(|name| (std::cmp::Reverse(position(name)), name.clone()));
    found.dedup();
    if found.len() > 1 && found.iter().any(|name| position(name).is_none()) {
        let names: NameList = found.iter().collect();
        return Err(Error::invalid(format!(
            "nothing says which of its factors are for which of {names}"
        ))
        .with_hint("merge it with PEFT"));
    }
    Ok(found)
}

/// The `number`th of `count` equal parts of a tensor, in this shape.
fn nth(tensor: &Tensor, number: u64, shape: [u64; 2]) -> Result<Tensor> {
    let length = shape[0] * shape[1];
    tensor.flat_part(number * length..(number + 1) * length)?.reshape(&shape)
}

/// The factors for the stack called `parameter`. `None` if they are those of one matrix.
pub(super) fn of_peft(
    module: &Module<'_>,
    parameter: &str,
    settings: &Settings,
    (names, strength): (&LoadedNames<'_>, f64),
) -> Result<Option<Stack>> {
    let [(down_name, down), (up_name, up)] = down_and_up(module)?;
    let base = names.checkpoint;
    let stored = names.find(parameter).and_then(|name| Place::of(base, [name]));
    if stored.as_ref().is_some_and(|it| it.names().all(|name| base.tensors[name].shape().len() < 3))
    {
        return Ok(None);
    }
    let rank = settings.rank(parameter).ok_or_else(|| Error::invalid("its config has no r"))?;
    let (rows, inputs) = match *down.shape() {
        [rows, inputs] if rows.is_multiple_of(rank) => (rows, inputs),
        _ => return Err(down.misshapen(down_name, &format!("[experts × {rank}, inputs]"))),
    };
    let outputs = match *up.shape() {
        [outputs, columns] if columns == rows => outputs,
        _ => return Err(up.misshapen(up_name, &format!("[outputs, {rows}]"))),
    };
    let count = rows / rank;
    let scale = settings.scale(parameter, rank)? * strength;
    // A is [experts, rank, inputs], but B is [outputs, rank, experts].
    let up = up.reshape(&[outputs * rank, count])?.transposed();
    let experts = (0..count).map(|number| {
        Ok(Factors::plain(
            nth(&up, number, [outputs, rank])?,
            nth(down, number, [rank, inputs])?,
            scale,
        ))
    });
    let place = stored
        .or_else(|| names.locate(parameter, count.saturating_mul(outputs).saturating_mul(inputs)));
    let is_transposed = place.and_then(|it| it.columns(base)) == Some(outputs);
    Ok(Some(Stack {
        experts: experts.collect::<Result<_>>()?,
        is_transposed: (inputs != outputs).then_some(is_transposed),
    }))
}

/// Gives square stacks the orientation that the adapter's other stacks show.
pub(super) fn orient<'s>(stacks: impl Iterator<Item = (&'s str, &'s mut Stack)>) -> Result<()> {
    let stacks: Vec<_> = stacks.collect();
    let shown = stacks.iter().find_map(|(_, stack)| stack.is_transposed);
    for (key, stack) in stacks {
        stack.is_transposed = stack.is_transposed.or(shown);
        if stack.is_transposed.is_none() {
            let key = quoted(key);
            return Err(Error::invalid(format!(
                "{key} is for square matrices, and nothing shows which way round"
            ))
            .with_hint("merge it with the release of PEFT that trained it"));
        }
    }
    Ok(())
}

/// mlx-lm's factors for the stack of experts at `path`, each with the name of that expert's weight.
pub(super) fn of_mlx(
    module: &Module<'_>,
    path: &str,
    scale: f64,
    names: &LoadedNames<'_>,
) -> Result<Vec<(String, Factors)>> {
    let [(down_name, down), (up_name, up)] = down_and_up(module)?;
    let (&[count, rank, inputs], &[_, outputs, _]) = (down.shape(), up.shape()) else {
        return Err(down.misshapen(down_name, "[experts, rank, inputs]"));
    };
    if up.shape() != [count, outputs, rank] {
        return Err(up.misshapen(up_name, &format!("[{count}, outputs, {rank}]")));
    }
    let found = names.architecture.and_then(|it| it.experts_of_mlx(path));
    let (names, position) = found.ok_or_else(|| {
        Error::invalid(format!(
            "the base's config does not say which experts {} is for",
            quoted(down_name)
        ))
        .with_hint("give the folder of the model as transformers has it, or --dequantize first")
    })?;
    let expert = |number| {
        let factors = Factors::plain(
            nth(up, number, [outputs, rank])?,
            nth(down, number, [rank, inputs])?,
            scale,
        );
        Ok((names.split(number, position), factors))
    };
    (0..count).map(expert).collect()
}
