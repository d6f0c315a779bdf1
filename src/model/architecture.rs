//! What the table says of one model: the entries of its class and of the models inside it, put
//! together as its config directs.
//!
//! A tensor's *key* is its name in the loaded model, without the prefix of the base model.

use std::collections::HashMap;

use serde_json::Value;

use super::table::{self, Class, Conversions, Counted, InnerModel, ModelType, StackFacts};
use crate::format::config::value_at;

pub(crate) const TIE_SETTING: &str = "tie_word_embeddings";
/// The prefix of the keys of a multimodal model's language model.
pub(crate) const TEXT_CONFIG: &str = "text_config.";
/// The conversions that every model has.
const LEGACY: &str = "@legacy";
/// How deep models can be inside each other. A config could otherwise go on for long.
const MAX_DEPTH: usize = 8;

#[derive(Default)]
pub(crate) struct Architecture {
    /// The name of the class. `None` if the table lacks it, so that all this is inferred.
    pub class: Option<String>,
    /// Whether the config names that class. Otherwise its head is a guess.
    pub is_declared: bool,
    /// The prefix of the base model, with its dot.
    pub prefix: String,
    /// Each has the prefix of the keys that it applies to, or `None` for whole names.
    pub(super) conversions: Vec<(Option<String>, &'static Conversions)>,
    /// The type of the config and of each inside it, by the prefix of their keys.
    pub(super) types: HashMap<String, &'static ModelType>,
    pub ties: Vec<TiedWeight>,
    pub stacks: Vec<Stack>,
    pub sizes: Vec<Size>,
    pub(super) classes: Vec<&'static Class>,
    /// Whether the config has its language model's keys at the top, and no config for that inside.
    pub is_flat: bool,
}

/// A weight that takes its values from another while its config says so.
pub(crate) struct TiedWeight {
    pub tied: Spellings,
    pub origin: Spellings,
    /// The prefix of the keys of the config that decides.
    pub config: String,
    pub can_untie: bool,
}

/// A tensor's whole names in the loaded model and in a saved one.
pub(crate) struct Spellings {
    pub loaded: String,
    pub stored: String,
}

pub(crate) struct Stack {
    /// The prefixes of its layers' keys, up to the number.
    pub modules: Vec<String>,
    /// The prefix of its config keys.
    pub config: String,
    /// The key that counts its layers and the other spellings of that, as whole paths.
    pub keys: Vec<String>,
    /// `None` for an unknown architecture.
    pub facts: Option<&'static StackFacts>,
}

/// A config value that sizes an axis of some tensors.
pub(crate) struct Size {
    pub what: Counted,
    /// The key, then others that may stand in for it, as whole paths.
    pub keys: Vec<String>,
    /// The axes by the tensors' keys, in which `*` is any number.
    pub axes: HashMap<String, usize>,
}

/// Where a model is inside the outermost one.
#[derive(Default)]
struct Place<'a> {
    /// The prefix of its tensors' names, and that of its config's keys.
    module: String,
    config: String,
    /// The conversions of the models around it, which already cover it.
    conversions: Vec<&'a str>,
    depth: usize,
}

fn dotted(name: &str) -> String {
    if name.is_empty() { String::new() } else { format!("{name}.") }
}

/// The type that the config at `key` names, in a `config` of the type `outer`. It has its default
/// one if a file leaves that out, repeats the outer model's, or has no say.
pub(super) fn inner_type<'a>(
    config: &'a Value,
    outer: Option<&ModelType>,
    key: &str,
) -> Option<&'a str> {
    if outer.is_some_and(|it| it.fixed_inner.iter().any(|fixed| fixed == key)) {
        return None;
    }
    let given = value_at(config, &format!("{key}.model_type"))?;
    given.as_str().filter(|_| *given != config["model_type"])
}

impl Architecture {
    /// `None` if the table has neither the config's class nor its type.
    pub(super) fn of(config: &Value) -> Option<Self> {
        let own_type = config["model_type"].as_str().and_then(table::entry::<ModelType>);
        let names = config["architectures"].as_array().into_iter().flatten();
        let mut declared = names.filter_map(|name| class_named(name.as_str()?));
        // Code that comes with a model has a type of its own, and may use one of our classes.
        let declared = declared
            .find(|(_, class)| own_type.is_none() || config["model_type"] == *class.model_type);
        let (name, class) = declared.or_else(|| class_named(&own_type?.class))?;
        let mut found = Self {
            class: Some(name.to_owned()),
            is_declared: declared.is_some(),
            prefix: dotted(&class.prefix),
            ..Self::default()
        };
        found.add_types(config, "", &class.model_type, 0);
        found.add(config, class, &Place::default());
        if config["text_config"].is_null() && config["num_hidden_layers"].is_u64() {
            found.flatten();
        }
        found.conversions.extend(table::entry(LEGACY).map(|legacy| (None, legacy)));
        if found.conversions.iter().any(|(_, each)| each.has_unknown_renames) {
            found.stacks.clear();
        }
        Some(found)
    }

    fn flatten(&mut self) {
        self.is_flat = self.types.contains_key(TEXT_CONFIG);
        let of_stacks =
            self.stacks.iter_mut().flat_map(|it| it.keys.iter_mut().chain([&mut it.config]));
        let of_sizes = self.sizes.iter_mut().flat_map(|it| &mut it.keys);
        for path in of_stacks.chain(of_sizes).chain(self.ties.iter_mut().map(|it| &mut it.config)) {
            if let Some(rest) = path.strip_prefix(TEXT_CONFIG) {
                *path = rest.to_owned();
            }
        }
    }

    fn add_types(&mut self, config: &Value, path: &str, name: &str, depth: usize) {
        let own = table::entry::<ModelType>(name).filter(|_| depth < MAX_DEPTH);
        let Some(own) = own else { return };
        self.types.insert(path.to_owned(), own);
        for (key, default) in &own.inner_types {
            let name = inner_type(config, Some(own), key).unwrap_or(default);
            self.add_types(&config[key], &format!("{path}{key}."), name, depth + 1);
        }
    }

    fn add(&mut self, config: &Value, class: &'static Class, place: &Place<'_>) {
        let whole = |name: &str| format!("{}{name}", place.module);
        let path = |key: &String| format!("{}{key}", place.config);
        let mut covering = place.conversions.clone();
        for (module, name) in &class.conversions {
            let scope = whole(&dotted(module));
            if !covering.contains(&&**name) {
                let scope = (!scope.is_empty()).then(|| self.without_prefix(&scope).to_owned());
                self.conversions.extend(table::entry(name).map(|found| (scope, found)));
            }
            covering.extend(module.is_empty().then_some(&**name));
        }
        let spellings = |name: &String| Spellings {
            loaded: whole(name),
            stored: whole(class.stored_names.get(name).unwrap_or(name)),
        };
        self.ties.extend(class.ties.iter().map(|(tied, origin)| TiedWeight {
            tied: spellings(tied),
            origin: spellings(origin),
            config: place.config.clone(),
            can_untie: !class.needs_ties,
        }));
        for facts in &class.stacks {
            let key = |module: &String| self.without_prefix(&whole(&dotted(module))).to_owned();
            let config = path(&facts.config);
            let keys = facts.keys.iter().map(|key| format!("{config}{key}")).collect();
            let modules = facts.modules.iter().map(key).collect();
            self.stacks.push(Stack { modules, config, keys, facts: Some(facts) });
        }
        for size in &class.sizes {
            let axes = size.axes.iter();
            let axes = axes.map(|(name, &axis)| (self.without_prefix(&whole(name)).into(), axis));
            let keys = size.keys.iter().map(path).collect();
            self.sizes.push(Size { what: size.what, keys, axes: axes.collect() });
        }
        self.classes.push(class);
        for part in class.parts.iter().filter(|_| place.depth < MAX_DEPTH) {
            let inner = Place {
                module: whole(&dotted(&part.module)),
                config: path(&dotted(&part.config)),
                conversions: covering.clone(),
                depth: place.depth + 1,
            };
            let own = place.config.split_terminator('.').fold(config, |it, key| &it[key]);
            let named = inner_type(own, self.type_at(&place.config), &part.config);
            if let Some(class) = class_of(part, named) {
                self.add(config, class, &inner);
            }
        }
    }

    pub fn without_prefix<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&self.prefix).unwrap_or(name)
    }

    /// Whether a loaded name has the prefix of the base model, as a head's does not.
    pub fn is_in_base_model(&self, name: &str) -> bool {
        !self.prefix.is_empty() && name.starts_with(&self.prefix)
    }

    /// For a classifier, the loaded names of the weights that a language model may lack.
    pub fn head(&self) -> &'static [String] {
        self.classes.first().map_or(&[], |class| &class.head)
    }

    /// The type of the config whose keys begin with `prefix`.
    pub fn type_at(&self, prefix: &str) -> Option<&'static ModelType> {
        self.types.get(prefix).copied()
    }

    /// The type of the config that has the key at `path`, and that key.
    pub fn owner_of<'a>(&self, path: &'a str) -> Option<(&'static ModelType, &'a str)> {
        let (prefix, key) = path.split_at(path.rfind('.').map_or(0, |dot| dot + 1));
        let prefix = if self.is_flat && prefix.is_empty() { TEXT_CONFIG } else { prefix };
        Some((self.type_at(prefix)?, key))
    }
}

/// The class of this type that is called `name`, or whose name ends so after the type's own start.
pub(crate) fn class_of_type(model_type: &str, name: &str) -> Option<String> {
    let base = &table::entry::<ModelType>(model_type)?.base_class;
    let names = [name.to_owned(), format!("{}{name}", base.trim_end_matches("Model"))];
    names
        .into_iter()
        .find(|name| class_named(name).is_some_and(|(_, it)| it.model_type == model_type))
}

fn class_named(name: &str) -> Option<(&str, &'static Class)> {
    Some((name, table::entry(name)?))
}

/// The class of an inner model. Its config can name another type than the default one, as the
/// language model of a multimodal one often does.
fn class_of(part: &InnerModel, model_type: Option<&str>) -> Option<&'static Class> {
    let default = table::entry::<Class>(&part.class)?;
    let other = model_type.filter(|name| !part.config.is_empty() && *name != default.model_type);
    let Some(other) = other else { return Some(default) };
    let other = table::entry::<ModelType>(other)?;
    let is_decoder = table::entry::<ModelType>(&default.model_type)?.causal_class == part.class;
    table::entry(if is_decoder { &other.causal_class } else { &other.base_class })
}
