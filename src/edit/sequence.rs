//! Applying several edits in their order.

use std::sync::Arc;

use super::{Edit, Findings, Input, Operand, Role};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::merge::MergeMethod;
use crate::source::OpenSettings;

/// Edits whose operands have been opened, or have failed to open.
pub(crate) struct Edits<'a>(Vec<(&'a Edit, Vec<Result<Input>>)>);

impl<'a> Edits<'a> {
    pub fn open(edits: &'a [Edit], opening: &OpenSettings) -> Self {
        let with_inputs = |edit: &'a Edit| {
            let open = |(operands, role): (&mut [Operand], Role)| {
                operands.iter().map(|operand| operand.open(role, opening)).collect()
            };
            (edit, edit.clone().operands_mut().map(open).unwrap_or_default())
        };
        Self(edits.iter().map(with_inputs).collect())
    }

    /// Fails if an operand did not open.
    pub fn check(&self) -> Result<()> {
        let mut inputs = self.0.iter().flat_map(|(_, inputs)| inputs);
        inputs.try_for_each(|input| input.as_ref().map(drop).map_err(Error::clone))
    }

    /// Applies the edits as far as possible, and adds any mistakes to `findings`.
    pub fn apply_noting(&self, source: Checkpoint, findings: &mut Findings) -> Arc<Checkpoint> {
        let mut edited = Arc::new(source);
        for (edit, inputs) in &self.0 {
            let opened: Vec<_> = inputs.iter().flatten().cloned().collect();
            findings.mistakes.extend(inputs.iter().filter_map(|input| input.clone().err()));
            if opened.len() == inputs.len() {
                edited = edit.apply(&edited, &opened, findings);
            } else if let Edit::Blend { others, .. } = edit {
                // Those that did open may have mistakes of their own.
                let others = others.iter().zip(inputs).filter(|(_, input)| input.is_ok());
                let others =
                    others.map(|(it, _)| Operand { density: None, ..it.clone() }).collect();
                let rest = Edit::Blend { others, method: MergeMethod::Linear, seed: None };
                edited = rest.apply(&edited, &opened, findings);
            }
        }
        edited
    }

    /// Passes on the warnings, and fails with all the mistakes.
    pub fn apply(&self, source: Checkpoint, warn: &dyn Fn(&str)) -> Result<Arc<Checkpoint>> {
        let mut findings = Findings::default();
        let edited = self.apply_noting(source, &mut findings);
        findings.warnings.iter().for_each(|warning| warn(warning));
        findings.into_result().map(|_| edited)
    }
}

impl Checkpoint {
    /// This checkpoint with `edits` applied in their order. It opens any adapters and other
    /// checkpoints that they name, and computes no tensor.
    ///
    /// # Errors
    /// With every mistake that it finds, such as a pattern that matches nothing.
    pub fn edit(&self, edits: &[Edit]) -> Result<Self> {
        let mut findings = Findings::default();
        let source = self.clone().with_companions(&[])?;
        let edited =
            Edits::open(edits, &OpenSettings::default()).apply_noting(source, &mut findings);
        let mut edited = Arc::unwrap_or_clone(edited);
        edited.warnings.extend(findings.into_result()?);
        Ok(edited)
    }
}
