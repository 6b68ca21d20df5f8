//! The lines that a migration removed from one file, so that `disable` can restore them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use similar::{Algorithm, DiffTag, capture_diff_slices};

/// A file without the module's rules, before and after the migration.
#[derive(Clone, Serialize, Deserialize)]
pub struct Removal {
    pub path: PathBuf,
    pub(super) before: String,
    pub(super) after: String,
}

impl Removal {
    /// Puts the removed lines back into `current`, which may have been edited since.
    pub fn restore(&self, current: &str) -> String {
        if current == self.after {
            return self.before.clone();
        }
        let [before, after, current] =
            [&*self.before, &*self.after, current].map(|text| text.lines().collect::<Vec<_>>());
        let edits = capture_diff_slices(Algorithm::Myers, &after, &current);
        // Where the line that was at `index` is now, or what replaced it.
        let map_index = |index: usize| {
            let edit = edits.iter().find(|edit| edit.old_range().contains(&index));
            edit.map_or(current.len(), |edit| match edit.tag() {
                DiffTag::Equal => edit.new_range().start + index - edit.old_range().start,
                _ => edit.new_range().start,
            })
        };
        let mut restored = current.clone();
        for removal in capture_diff_slices(Algorithm::Myers, &after, &before).iter().rev() {
            if removal.tag() != DiffTag::Equal {
                let index = map_index(removal.old_range().start);
                restored.splice(index..index, before[removal.new_range()].iter().copied());
            }
        }
        restored.join("\n") + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removed_lines_are_restored_in_a_file_that_was_edited_since() {
        let removal = Removal {
            path: PathBuf::new(),
            before: "a\nX\nb\nc\nY\nZ\n".into(),
            after: "a\nb\nc\n".into(),
        };
        assert_eq!(
            removal.restore("new\na\nb\nchanged\nlast\n"),
            "new\na\nX\nb\nchanged\nlast\nY\nZ\n"
        );
    }
}
