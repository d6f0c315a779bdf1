//! The parts of a tensor's name, which dots separate.

pub(crate) fn first_part(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

/// The start of `name` up to its first number, and that number.
pub(crate) fn first_number(name: &str) -> Option<(&str, u64)> {
    let mut start = 0;
    name.split_inclusive('.').find_map(|part| {
        start += part.len();
        Some((&name[..start - part.len()], number_of(part.strip_suffix('.')?)?))
    })
}

/// The value of a part of a name, if it is a number as Python prints one.
pub(crate) fn number_of(part: &str) -> Option<u64> {
    let is_plain = part.starts_with(|it| matches!(it, '1'..='9')) || part == "0";
    part.parse().ok().filter(|_| is_plain)
}

/// `name` with `*` for each part that is a number.
pub(crate) fn with_any_number(name: &str) -> String {
    let parts = name.split('.').map(|part| if number_of(part).is_some() { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}
