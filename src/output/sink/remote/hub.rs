//! Sending files to the Hub, and making one commit of them.
//!
//! The Hub wants a large file's hash before its bytes, so each is read twice.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::parts::{self, SendPart};
use super::reader::{Reader, STRETCH};
use super::replacement::Replacement;
use super::senders::Senders;
use super::uploader::{File, Uploader};
use crate::error::{Error, Result};
use crate::storage::remote::{Addition, LargeFile, Repository, Transfer};
use crate::tensor::ahead::Pulse;
use crate::tensor::content::{ContentRef, Progress};
use crate::text::quoted;

/// The ticket of a file that is stored outside Git.
const LARGE: &str = "lfs";
/// How many of a file's first bytes the Hub sees, to decide that.
const SAMPLE: u64 = 512;
/// How often a file gets new addresses after its old ones have expired.
const RENEWALS: usize = 2;

pub(super) struct HubUploader(pub Arc<Repository>);

/// The name of `content` on the Hub, and a cheaper checksum by which the second read is known to be
/// the same.
fn hashed(content: &ContentRef, progress: Progress<'_>) -> Result<(LargeFile, u32)> {
    let (mut sha256, mut crc32) = (Sha256::new(), crc32fast::Hasher::new());
    let mut reader = Reader::new(content.clone());
    let mut buffer = [Vec::new()];
    let size = content.len();
    for (_, range) in parts::cut(size, STRETCH) {
        buffer[0].resize((range.end - range.start) as usize, 0);
        reader.fill(&mut buffer, &mut |done, _| progress(range.start + done, size))?;
        sha256.update(&buffer[0]);
        crc32.update(&buffer[0]);
    }
    Ok((LargeFile { oid: hex::encode(sha256.finalize()), size }, crc32.finalize()))
}

impl HubUploader {
    /// It reports twice the file's size as its progress.
    fn send_large(&self, file: &File, progress: Progress<'_>) -> Result<LargeFile> {
        let (large, crc32) = hashed(&file.content, progress)?;
        let mut renewals = 0..RENEWALS;
        let ask = || self.0.transfer(&large);
        while let Some(transfer) =
            self.0.retries().interruptibly(ask, &mut || progress(large.size, large.size))?
        {
            match self
                .transfer(file, &transfer.into(), crc32, &mut |done, all| progress(all + done, all))
            {
                Err(error) if Transfer::has_expired(&error) && renewals.next().is_some() => {}
                sent => return sent.map(|()| large),
            }
        }
        Ok(large)
    }

    fn transfer(
        &self,
        file: &File,
        transfer: &Arc<Transfer>,
        crc32: u32,
        progress: Progress<'_>,
    ) -> Result<()> {
        let content = &file.content;
        let mut senders = Senders::new(content.len(), parts::budget([content].into_iter()));
        let parts = parts::cut(content.len(), transfer.part_size).collect();
        let (repository, to) = (self.0.clone(), transfer.clone());
        let send: SendPart =
            Arc::new(move |number, payload| repository.send_part(&to, number, payload));
        let mut jobs = parts::start(content, parts, &send, &mut senders, progress)?;
        jobs.sort_unstable();
        let sent = senders.finish(progress)?;
        let mut again = crc32fast::Hasher::new();
        for (_, job) in &jobs {
            again.combine(&sent[*job].crc32);
        }
        if again.finalize() != crc32 {
            return Err(Error::invalid(format!(
                "{} came out differently when it was read again",
                quoted(&file.key)
            ))
            .with_hint("the Hub needs two reads: check that nothing is changing the source"));
        }
        let tags: Vec<_> = jobs.iter().map(|(_, job)| sent[*job].tag.clone()).collect();
        let all = content.len();
        self.0
            .retries()
            .interruptibly(|| self.0.finish(transfer, &tags), &mut || progress(all, all))
    }
}

impl Uploader for HubUploader {
    // The Hub's own client downloads nothing larger, unless it has Xet.
    fn largest_file(&self) -> u64 {
        50_000_000_000
    }

    fn begin(&mut self, files: &mut [File], _: &Replacement, pulse: Pulse<'_>) -> Result<()> {
        let card = files.iter().find(|file| file.key == "README.md");
        let card = card.map(|it| it.content.read_vec(0, it.content.len())).transpose()?;
        let mut samples = Vec::new();
        for File { key, content, .. } in &*files {
            samples.push((&**key, content.len(), content.read_start(SAMPLE)?));
        }
        let ask = || {
            card.iter().try_for_each(|it| self.0.check_card(&String::from_utf8_lossy(it)))?;
            self.0.create_if_missing()?;
            self.0.are_large(&samples)
        };
        for (is_large, file) in self.0.retries().interruptibly(ask, pulse)?.into_iter().zip(files) {
            if is_large {
                LARGE.clone_into(&mut file.ticket);
            }
        }
        Ok(())
    }

    fn send(&self, files: &mut [&mut File], progress: Progress<'_>) -> Result<()> {
        let total = files.iter().map(|file| file.content.len()).sum();
        let mut before = 0;
        for file in files {
            let mut own = |done, _| progress(before + done / 2, total);
            let addition = if file.ticket == LARGE {
                Addition::Large(self.send_large(file, &mut own)?)
            } else {
                let mut whole = [vec![0; file.content.len() as usize]];
                Reader::new(file.content.clone()).fill(&mut whole, &mut own)?;
                Addition::regular(&whole[0])
            };
            file.receipt = serde_json::json!(addition).to_string();
            before += file.content.len();
        }
        Ok(())
    }

    fn publish(&mut self, files: &[File], replacement: &Replacement) -> Result<()> {
        let added = files.iter().map(|file| Ok((&*file.key, file.parsed_receipt()?)));
        self.0.commit(&added.collect::<Result<Vec<_>>>()?, &replacement.removed)
    }

    // A file that no commit names is not seen, and need not be sent again by the next run.
    fn abort(&mut self, _: &Replacement) -> Result<()> {
        Ok(())
    }
}
