//! The source's bytes on their way to the target: limited, counted and hashed as they pass.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;

use crate::store::{BLOCK, BlockHash, Content, Error, Fault, Result, gone_is_changed, hash_block};

pub struct Reader<'a> {
    content: Box<dyn Content>,
    size: u64,
    /// Applies the bandwidth limit, and fails when the engine stops.
    account: &'a (dyn Fn(u64) -> Result<()> + Sync),
    /// Of the blocks that the target read whole, so they describe what it holds.
    hashes: BTreeMap<u64, BlockHash>,
    /// The start of a block that is being read in pieces, and the pieces so far.
    partial: (u64, Vec<u8>),
    /// Makes the target read through us, so that no hash is missed.
    pub hide_file: bool,
    /// Lets the copy be published even if the file changed meanwhile.
    pub tolerate_change: bool,
    pub changed: bool,
    /// Asked when all has been read, before the copy is published.
    pub last_check: &'a (dyn Fn() -> Result<()> + Sync),
    /// For an append: the old size and its hashes. A store that reads those bytes again must get the same.
    pub extends: (u64, Vec<BlockHash>),
}

impl<'a> Reader<'a> {
    pub fn new(content: Box<dyn Content>, size: u64, account: &'a (dyn Fn(u64) -> Result<()> + Sync)) -> Self {
        let partial = (0, Vec::new());
        Self {
            content,
            size,
            account,
            hashes: BTreeMap::new(),
            partial,
            hide_file: false,
            tolerate_change: false,
            changed: false,
            last_check: &|| Ok(()),
            extends: (0, Vec::new()),
        }
    }

    /// The source itself, for comparisons that send nothing.
    pub fn source(&mut self) -> &mut dyn Content {
        &mut *self.content
    }

    /// Prepares to hash the block that an append continues. False if the source no longer has the
    /// bytes that `expected` describes.
    pub fn resume_block(&mut self, old_size: u64, expected: Option<&BlockHash>) -> Result<bool> {
        let mut bytes = vec![0; (old_size % BLOCK) as usize];
        let start = old_size - bytes.len() as u64;
        self.content.read_at(start, &mut bytes).map_err(gone_is_changed)?;
        let intact = bytes.is_empty() || expected == Some(&hash_block(&bytes));
        if intact {
            self.partial = (start, bytes);
        }
        Ok(intact)
    }

    fn check_old_bytes(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (old_size, hashes) = &self.extends;
        let old = bytes.get(..old_size.saturating_sub(offset).min(BLOCK) as usize);
        match old.zip(hashes.get((offset / BLOCK) as usize)).filter(|_| offset.is_multiple_of(BLOCK)) {
            Some((old, hash)) if hash_block(old) != *hash => {
                Err(Error::new(Fault::Changed, "it was overwritten while an append was being sent"))
            }
            _ => Ok(()),
        }
    }

    fn hash(&mut self, mut offset: u64, mut bytes: &[u8]) {
        while !bytes.is_empty() && offset < self.size {
            let start = offset - offset % BLOCK;
            let length = (self.size - start).min(BLOCK) as usize;
            let (piece, rest) = bytes.split_at(bytes.len().min(length - (offset - start) as usize));
            if piece.len() == length {
                self.hashes.insert(start / BLOCK, hash_block(piece));
            } else if offset == start {
                self.partial = (start, piece.to_vec());
            } else if self.partial.0 == start && self.partial.1.len() as u64 == offset - start {
                self.partial.1.extend_from_slice(piece);
                if self.partial.1.len() == length {
                    self.hashes.insert(start / BLOCK, hash_block(&self.partial.1));
                }
            }
            (offset, bytes) = (offset + piece.len() as u64, rest);
        }
    }

    /// The hashes of the new copy, if all are known. `unread` gives those of blocks that never passed.
    pub fn hashes(&self, unread: impl Fn(u64) -> Option<BlockHash>) -> Option<Vec<BlockHash>> {
        (0..self.size.div_ceil(BLOCK)).map(|index| self.hashes.get(&index).copied().or_else(|| unread(index))).collect()
    }
}

impl Content for Reader<'_> {
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self.account)(buffer.len() as u64)?;
        self.content.read_at(offset, buffer).map_err(gone_is_changed)?;
        self.hash(offset, buffer);
        self.check_old_bytes(offset, buffer)
    }

    fn next_data(&mut self, offset: u64) -> Result<Option<Range<u64>>> {
        self.content.next_data(offset)
    }

    fn file(&self) -> Option<&File> {
        self.content.file().filter(|_| !self.hide_file)
    }

    fn account(&mut self, bytes: u64) -> Result<()> {
        (self.account)(bytes)
    }

    fn confirm(&mut self) -> Result<()> {
        crate::crash_point::reached("drafted");
        (self.last_check)()?;
        match self.content.confirm().map_err(gone_is_changed) {
            Err(error) if error.fault == Fault::Changed && self.tolerate_change => {
                self.changed = true;
                Ok(())
            }
            confirmed => confirmed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::InMemory;

    #[test]
    fn an_append_fails_if_it_would_send_other_bytes_in_the_old_ones_place() {
        let hashes = InMemory(b"old".to_vec()).block_hashes(3).unwrap();
        for (now, is_sent) in [(b"old+new", true), (b"OLD+new", false)] {
            let mut reader = Reader::new(Box::new(InMemory(now.to_vec())), 7, &|_| Ok(()));
            reader.extends = (3, hashes.clone());
            assert_eq!(reader.read_at(0, &mut [0; 7]).is_ok(), is_sent);
        }
    }

    #[test]
    fn hashes_are_the_same_however_the_reads_are_cut() {
        let bytes: Vec<u8> = (0..BLOCK * 5 / 2).map(|index| (index % 251) as u8).collect();
        let size = bytes.len() as u64;
        let expected = InMemory(bytes.clone()).block_hashes(size).unwrap();
        for step in [BLOCK, 3 * BLOCK, 300_001] {
            let mut reader = Reader::new(Box::new(InMemory(bytes.clone())), size, &|_| Ok(()));
            assert_eq!(reader.hashes(|_| None), None);
            for offset in (0..size).step_by(step as usize) {
                reader.read_at(offset, &mut vec![0; step.min(size - offset) as usize]).unwrap();
            }
            assert_eq!(reader.hashes(|_| None).unwrap(), expected, "{step}");
        }
    }
}
