//! The tensors that another checkpoint has for ours, as far as an edit's filter lets it give them.

use super::filter::NameFilter;
use super::operand::OpenOperand;
use crate::error::{Error, Result};
use crate::model::table::Counted;
use crate::model::{Model, Pairing, Partner};
use crate::text::quoted;

pub(super) struct Paired<'a> {
    pub operand: &'a OpenOperand<'a>,
    pub pairing: Pairing<'a>,
}

impl<'a> Paired<'a> {
    pub fn of(
        ours: &'a Model<'a>,
        theirs: &'a Model<'a>,
        operand: &'a OpenOperand<'a>,
    ) -> Result<Self> {
        if let Some(error) = crate::check::incompleteness(operand.checkpoint)? {
            return Err(error);
        }
        let pairing = Pairing::of(ours, theirs);
        let pairing =
            pairing.map_err(|error| error.during(format!("cannot pair with {}", operand.name)))?;
        Ok(Self { operand, pairing })
    }

    /// Whether the filter includes one of our names. Names that are one tensor on both sides count
    /// as one.
    pub fn includes(&self, name: &str) -> Result<bool> {
        let NameFilter { only, except } = self.operand.filter;
        let ties = self.pairing.our_ties();
        let mut names = vec![name];
        let is_filtered = !(only.is_empty() && except.is_empty());
        for other in ties.names_with(name).filter(|_| is_filtered) {
            if self.has_one_tensor_for(name, other)? && ties.are_tied(name, other)? {
                names.push(other);
            }
        }
        Ok(self.operand.filter.includes_any(&names))
    }

    /// Their tensor for one of our names, unless the filter leaves that out.
    pub fn partner(&self, name: &str) -> Result<Option<Partner>> {
        if self.includes(name)? { self.pairing.partner(name) } else { Ok(None) }
    }

    fn has_one_tensor_for(&self, first: &str, second: &str) -> Result<bool> {
        are_equal(self.pairing.partner(first)?, self.pairing.partner(second)?)
    }

    /// Whether it gives two of our names the same values, or gives neither any.
    pub fn treats_alike(&self, first: &str, second: &str) -> Result<bool> {
        are_equal(self.partner(first)?, self.partner(second)?)
    }

    /// Fails if their classifier stands for other labels than ours, and the edit `uses` it. That is
    /// given the name that the classifier has among ours.
    pub fn check_labels(
        &self,
        ours: &Model<'_>,
        theirs: &Model<'_>,
        uses: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let ([ours], [theirs]) = (&ours.parts[..], &theirs.parts[..]) else { return Ok(()) };
        let labels =
            [ours, theirs].map(|part| part.setting("id2label").filter(|it| it["0"] != "LABEL_0"));
        let [Some(own), Some(other)] = labels else { return Ok(()) };
        let architecture = &theirs.architecture;
        let sizes =
            architecture.sizes.iter().filter(|it| it.what == Counted::Labels && own != other);
        let is_classifier =
            |name: &&str| sizes.clone().any(|it| it.axes.contains_key(&architecture.key(name)));
        let mut names =
            theirs.checkpoint.names().filter(is_classifier).map(|it| self.pairing.our_name_for(it));
        let Some(name) = names.find(|name| self.operand.filter.includes(name) && uses(name)) else {
            return Ok(());
        };
        Err(Error::invalid(format!(
            "{} has other labels, or another order of them, for {}",
            self.operand.name,
            quoted(&name)
        ))
        .with_hint(
            "leave the classifier out with --except, or first give its id2label with --set-config",
        ))
    }

    /// The names that only they have.
    pub fn only_theirs(&self, theirs: &Model<'a>) -> Result<Vec<&'a str>> {
        let back = self.pairing.flipped();
        let mut names = Vec::new();
        for name in theirs.checkpoint.names().filter(|name| back.is_in_model(name)) {
            if back.partner(name)?.is_none() {
                names.push(name);
            }
        }
        Ok(names)
    }
}

fn are_equal(first: Option<Partner>, second: Option<Partner>) -> Result<bool, Error> {
    match (first, second) {
        (Some(first), Some(second)) => first.tensor.equals(&second.tensor),
        (first, second) => Ok(first.is_none() && second.is_none()),
    }
}
