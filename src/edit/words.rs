//! Writing edits as the options that give them.

use super::glob::Glob;
use super::options::{Flag, Given, OPTIONS};
use super::set_config::Setting;
use super::{Edit, NameFilter, Operand};
use crate::merge::MergeMethod;
use crate::text::printable;

/// The options that give these edits, as a shell takes them.
pub(crate) fn to_text(edits: &[Edit]) -> String {
    printable(&shell_words::join(to_words(edits)))
}

fn to_words(edits: &[Edit]) -> Vec<String> {
    let words_of = |(flag, values): Given| {
        let names = OPTIONS.iter().filter(move |option| option.0 == flag);
        names.map(|option| format!("--{}", option.1)).chain(values)
    };
    let options = edits.iter().zip(1..).flat_map(|(edit, next)| options_of(edit, edits.get(next)));
    options.flat_map(words_of).collect()
}

fn options_of(edit: &Edit, next: Option<&Edit>) -> Vec<Given> {
    let of_filter = |filter: &NameFilter, only: Flag, except: Flag| {
        let given = |flag, glob: &Glob| (flag, vec![glob.clone().into()]);
        let excepted = filter.except.iter().map(|glob| given(except, glob));
        filter.only.iter().map(|glob| given(only, glob)).chain(excepted).collect::<Vec<Given>>()
    };
    let of_operand = |flag, operand: &Operand| {
        let mut options = vec![(flag, vec![operand.source.clone()])];
        options.extend(operand.weight.map(|weight| (Flag::Weight, vec![weight.to_string()])));
        options.extend(operand.alpha.map(|alpha| (Flag::Alpha, vec![alpha.to_string()])));
        options.extend(operand.density.map(|density| (Flag::Density, vec![density.to_string()])));
        [options, of_filter(&operand.filter, Flag::Only, Flag::Except)].concat()
    };
    match edit {
        Edit::Select(filter) => of_filter(filter, Flag::Select, Flag::Drop),
        Edit::Rename(renaming) => vec![(Flag::Rename, <[_; 2]>::from(renaming.clone()).into())],
        Edit::Cast { dtype, filter } => {
            let cast = vec![(Flag::Cast, vec![dtype.name().to_lowercase()])];
            [cast, of_filter(filter, Flag::Only, Flag::Except)].concat()
        }
        Edit::Dequantize(dtype) => vec![(Flag::Dequantize, vec![dtype.name().to_lowercase()])],
        Edit::Lora(adapter) => of_operand(Flag::Lora, adapter),
        Edit::Blend { others, method, seed } => {
            let blends = others.iter().flat_map(|it| of_operand(Flag::Blend, it));
            let seed = seed.map(|seed| (Flag::Seed, vec![seed.to_string()]));
            // Without its --method, a blend would run on into the next.
            let is_named =
                *method != MergeMethod::Linear || matches!(next, Some(Edit::Blend { .. }));
            let method = is_named.then(|| (Flag::Method, vec![method.name().into()]));
            blends.chain(method).chain(seed).collect()
        }
        Edit::Like(model) => of_operand(Flag::Like, model),
        Edit::Take(other) => of_operand(Flag::Take, other),
        Edit::Layers { list, filter } => [
            vec![(Flag::Layers, vec![list.clone().into()])],
            of_filter(filter, Flag::Only, Flag::Except),
        ]
        .concat(),
        Edit::SetConfig(settings) => {
            let option = |(key, setting): &(String, Setting)| match setting {
                Setting::Json(value) => (Flag::SetConfig, vec![format!("{key}={value}")]),
                Setting::Unset | Setting::Nothing => (Flag::UnsetConfig, vec![key.clone()]),
            };
            settings.iter().map(option).collect()
        }
        Edit::SetMetadata(values) => {
            let option = |(key, value): &(String, Option<String>)| match value {
                Some(value) => (Flag::SetMetadata, vec![format!("{key}={value}")]),
                None => (Flag::UnsetMetadata, vec![key.clone()]),
            };
            values.iter().map(option).collect()
        }
        Edit::Quantize { scheme, filter } => [
            vec![(Flag::Quantize, vec![scheme.clone()])],
            of_filter(filter, Flag::Only, Flag::Except),
        ]
        .concat(),
        Edit::Imatrix(file) => of_operand(Flag::Imatrix, file),
        Edit::Experts(form) => vec![(Flag::Experts, vec![form.word().into()])],
        Edit::Assign(_) | Edit::RenameEach(_) | Edit::Map(_) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::edit::options::parse_words;

    #[test]
    fn every_option_comes_back_from_json_and_from_words() {
        let line = r"--select a* --select b --drop c --rename (x) \1y --cast bf16 --only d --except e
            --dequantize f32 --lora f --weight 0.30000000000000004 --alpha 8 --only g --blend h --weight -1
            --blend i --weight 0.9238795325112867 --except j --set-metadata k=l=m --unset-metadata n
            --like o --take p --only q --layers 0-2,5 --only r --set-config s.t=[1] --unset-config u
            --experts fused --imatrix v --quantize q4_k_m --quantize fp8 --except w
            --blend x --density 0.5 --method dare-ties --seed 3 --blend y --method slerp
            --blend z --method linear --blend z";
        let words: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
        assert!(OPTIONS.iter().all(|option| words.contains(&format!("--{}", option.1))));
        let json = serde_json::to_string(&parse_words(&words).unwrap()).unwrap();
        assert_eq!(to_words(&serde_json::from_str::<Vec<Edit>>(&json).unwrap()), words);
    }
}
