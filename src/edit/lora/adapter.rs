//! An adapter's tensors, gathered by what they change.

use indexmap::IndexMap;

use super::keys::{self, Key, KeyRole};
use super::settings::{Settings, unknown};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::tensor::low_rank::{Magnitudes, Update};
use crate::text::{NameList, quoted};

/// What an adapter does to one tensor of its base.
pub(super) struct AdapterTarget<'a> {
    /// The name of one of the adapter's tensors, for messages.
    pub key: &'a str,
    pub component: &'static str,
    /// The name of the base's tensor within that component, as the adapter spells it.
    pub path: String,
    pub change: Delta,
    pub settings: Option<&'a Settings>,
}

pub(super) enum Delta {
    Product(Factors),
    /// A tensor to add, and its scale.
    Sum(Tensor, f64),
    Whole(Tensor),
}

pub(super) struct Factors {
    /// The B matrix, of shape `[outputs, rank]`.
    up: Tensor,
    /// The A matrix, of shape `[rank, inputs]` followed for a convolution by its kernel's sizes.
    down: Tensor,
    scale: f64,
    magnitudes: Option<Tensor>,
    pub is_embedding: bool,
}

type Module<'a> = IndexMap<KeyRole, (&'a str, &'a Tensor)>;

/// Groups an adapter's tensors into changes to the base's tensors. `strength` multiplies each
/// scale.
pub(super) fn targets<'a>(
    adapter: &'a Checkpoint,
    settings: &'a IndexMap<String, Settings>,
    strength: f64,
) -> Result<Vec<AdapterTarget<'a>>> {
    let mut modules = IndexMap::<_, Module<'_>>::new();
    for (name, tensor) in adapter.tensors().filter(|(name, _)| !keys::is_spare(name, adapter)) {
        if let Some(kind) = keys::other_kind(name) {
            return Err(unknown(&format!("{kind}, in {}", quoted(name))));
        }
        let Key { component, path, role, .. } = Key::parse(name);
        let module = modules.entry((component, path)).or_default();
        if let Some((other, _)) = module.insert(role, (name, tensor)) {
            let name = quoted(name);
            let other = quoted(other);
            return Err(Error::invalid(format!("{other} and {name} stand for the same thing")));
        }
    }
    if !adapter.unsupported.is_empty() {
        let names: NameList = adapter.unsupported.keys().collect();
        return Err(Error::invalid(format!("some of its tensors cannot be read: {names}")));
    }
    if !modules.values().any(|module| module.contains_key(&KeyRole::Down)) {
        let names: NameList = adapter.names().collect();
        return Err(Error::invalid(format!("it has no LoRA factors among its tensors: {names}"))
            .with_hint("to mix in a whole model, blend it"));
    }
    let mut targets = Vec::new();
    for ((component, path), module) in modules {
        let settings = settings.get(component).or(settings.get(""));
        let mut add = |key, path, change| {
            targets.push(AdapterTarget { key, component, path, change, settings });
        };
        match (module.len(), module[0]) {
            (1, (key, tensor)) if module.contains_key(&KeyRole::Whole) => {
                add(key, path, Delta::Whole(tensor.clone()));
            }
            // With no factors beside it, this is a parameter that happens to have that name.
            (1, (key, tensor)) if module.contains_key(&KeyRole::Alpha) => {
                add(key, format!("{path}.alpha"), Delta::Whole(tensor.clone()));
            }
            (_, (key, _)) => {
                let factors = Factors::of(&module, &path, settings, strength)?;
                if let Some(&(key, bias)) = module.get(&KeyRole::UpBias) {
                    add(key, format!("{path}.bias"), Delta::Sum(bias.clone(), factors.scale));
                }
                add(key, format!("{path}.weight"), Delta::Product(factors));
            }
        }
    }
    Ok(targets)
}

impl Factors {
    fn of(
        module: &Module<'_>,
        path: &str,
        settings: Option<&Settings>,
        strength: f64,
    ) -> Result<Self> {
        let misshapen =
            |(name, tensor): (&str, &Tensor), expected: &str| tensor.misshapen(name, expected);
        let lacking =
            |what| Error::invalid(format!("{} has no {what} beside it", quoted(module[0].0)));
        for (&role, &(name, tensor)) in module {
            let is_number = tensor.dtype().is_castable()
                || tensor.dtype().is_small_float()
                || (role == KeyRole::Alpha && tensor.dtype().is_integer());
            if !is_number || tensor.elements() == 0 {
                return Err(misshapen((name, tensor), "floats"));
            }
        }
        let down = *module.get(&KeyRole::Down).ok_or_else(|| lacking("lora_A or lora_down"))?;
        let up = *module.get(&KeyRole::Up).ok_or_else(|| lacking("lora_B or lora_up"))?;
        let &[rank, _, ..] = down.1.shape() else { return Err(misshapen(down, "[rank, inputs]")) };
        let outputs = up.1.elements() / rank;
        if !up.1.shape().starts_with(&[outputs, rank]) {
            return Err(misshapen(up, &format!("[outputs, {rank}]")));
        }
        let magnitudes = module.get(&KeyRole::Magnitudes).copied();
        match magnitudes {
            Some(it) if it.1.elements() != outputs => {
                return Err(misshapen(it, "one for each output"));
            }
            None if settings.is_some_and(|it| it.uses_dora) => {
                return Err(lacking("lora_magnitude_vector"));
            }
            _ => {}
        }
        let scale = match (module.get(&KeyRole::Alpha), settings) {
            (Some(&alpha), _) if alpha.1.elements() != 1 => {
                return Err(misshapen(alpha, "one number"));
            }
            (Some((_, alpha)), _) => match alpha.read_f64(0, 1)?[0] {
                // In kohya's files, an alpha of zero means that alpha equals the rank.
                0.0 => 1.0,
                alpha => alpha / rank as f64,
            },
            (None, Some(settings)) => settings.scale(path, rank)?,
            (None, None) => 1.0,
        };
        Ok(Self {
            up: up.1.viewed(up.1.dtype(), &[outputs, rank]),
            down: down.1.clone(),
            scale: scale * strength,
            magnitudes: magnitudes.map(|(_, tensor)| tensor.clone()),
            is_embedding: Key::parse(down.0).is_embedding,
        })
    }

    /// The shape of the weight that the factors update: `[outputs, inputs]`, then any kernel sizes.
    pub fn shape(&self) -> Vec<u64> {
        [&self.up.shape()[..1], &self.down.shape()[1..]].concat()
    }

    /// The low-rank update for a weight of `shape`, or `None` if the factors do not fit it.
    pub fn update(&self, shape: &[u64], is_transposed: bool) -> Option<Update> {
        let mut own = self.shape();
        let scale = self.scale;
        let magnitudes = self.magnitudes.clone();
        let magnitudes =
            magnitudes.map(|values| Magnitudes { values, are_of_columns: is_transposed });
        if is_transposed {
            own.reverse();
            return (own.len() == 2 && own == shape).then(|| Update {
                left: self.down.matrix_transposed(),
                right: self.up.matrix_transposed(),
                scale,
                magnitudes,
            });
        }
        // A layer can be linear in one library and a convolution of size 1 in another.
        let (short, long) = if own.len() < shape.len() { (&*own, shape) } else { (shape, &*own) };
        let more = long.strip_prefix(short).filter(|_| short.len() > 1)?;
        more.iter().all(|&size| size == 1).then(|| Update {
            left: self.up.clone(),
            right: self.down.clone(),
            scale,
            magnitudes,
        })
    }
}
