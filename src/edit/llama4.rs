//! A quantized Llama 4 has linear layers for each expert. The plain one stacks their transposes.

use super::builder::Builder;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::Part;
use crate::tensor::Tensor;
use crate::tensor::index::Item;

/// Each stack, and the layers that it holds side by side.
const STACKS: [(&str, &[&str]); 2] = [("gate_up", &["gate", "up"]), ("down", &["down"])];

pub(super) fn is_llama4(part: &Part<'_>) -> bool {
    part.config["model_type"].as_str().is_some_and(|it| it.starts_with("llama4"))
}

pub(super) fn stack(plain: &Checkpoint, builder: &mut Builder<'_>) -> Result<()> {
    for module in plain.names().filter_map(|name| name.strip_suffix(".0.down_proj.weight")) {
        let name = |expert, layer| format!("{module}.{expert}.{layer}_proj.weight");
        let count = (0..plain.tensors.len() as u64)
            .take_while(|&it| plain.tensors.contains_key(&name(it, "down")))
            .count() as u64;
        for (stack, layers) in STACKS {
            let names =
                (0..count).flat_map(|expert| layers.iter().map(move |&it| name(expert, it)));
            let names: Vec<_> = names.collect();
            let matrices =
                names.iter().map(|name| plain.tensor(name)).collect::<Result<Vec<_>>>()?;
            let rows = Tensor::concat(&matrices, 0)?;
            let &[height, width] = rows.shape() else {
                return Err(matrices[0].misshapen(&names[0], "a matrix"));
            };
            let stacked = rows.reshape(&[count, height / count, width])?.permute(&[0, 2, 1])?;
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            builder.replace(&names, vec![(format!("{module}.{stack}_proj"), stacked)]);
        }
    }
    Ok(())
}

pub(super) fn unstack(plain: &Checkpoint, builder: &mut Builder<'_>) -> Result<()> {
    for (name, tensor) in plain.tensors() {
        let Some((module, stack)) = name.rsplit_once(".experts.") else { continue };
        let found = STACKS.iter().find(|it| Some(it.0) == stack.strip_suffix("_proj"));
        let Some((_, layers)) = found else { continue };
        let parts = layers.len() as u64;
        let (count, width, height) = match *tensor.shape() {
            [count, width, all] if all % parts == 0 && tensor.nbytes() > 0 => {
                (count, width, all / parts)
            }
            _ => return Err(tensor.misshapen(name, "a stack of the experts' matrices")),
        };
        let mut outputs = Vec::new();
        for expert in 0..count {
            let own = tensor.select(&[Item::At(expert as i64)])?.sliced_from(tensor)?;
            let own = own.reshape(&[width, parts, height])?.permute(&[1, 2, 0])?;
            for (layer, position) in layers.iter().zip(0..) {
                let matrix = own.select(&[Item::At(position)])?.sliced_from(&own)?;
                outputs.push((format!("{module}.experts.{expert}.{layer}_proj.weight"), matrix));
            }
        }
        builder.replace(&[name], outputs);
    }
    Ok(())
}
