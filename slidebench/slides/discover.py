"""This module finds the slides in a folder, and the files that each is made of."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from slidebench.filenames import IMAGE_SUFFIXES, TIFF_SUFFIXES, walk, without_suffix
from slidebench.slides.dicom import DicomFolder, dicom_in, has_dicom_suffix
from slidebench.slides.reader_choice import SlideReader, SlideReaders

IsSlideId = Callable[[str], bool]

_PREVIEW = r"(?:label|macro|overview|preview|thumb|thumbnail)(?:[ _-]?image)?"
_PREVIEW_FILE = re.compile(rf"{_PREVIEW}(?:[ ._-]+(.+))?|(.+?)[ ._-]+{_PREVIEW}", re.IGNORECASE)
_PREVIEW_WORD = re.compile(_PREVIEW, re.IGNORECASE)
_ITS_FOLDER = "."
_PREVIEW_FOLDER = re.compile(rf"{_PREVIEW}s?", re.IGNORECASE)
_LARGEST_PREVIEW_BYTES = 50 << 20
_PLAIN_FOLDERS = ("data", "dcm", "dicom", "dicoms", "images", "slides", "wsi")
_SERIAL_NAME = re.compile(r"(dcm|im|image|img|instance|level)?[_-]?0*\d|\d+(\.\d+){2,}", re.I)


@dataclass(frozen=True)
class SlideFile:
    path: Path
    """The path names the slide. It is a file, or the folder of its tiles or DICOM files."""
    files: tuple[Path, ...]
    """These are all the slide's files. For a whole slide, the first is the one to open."""
    is_tile_folder: bool = False
    reader: SlideReader | None = None

    @property
    def name(self) -> str:
        name = self.path.name or self.path.resolve().name
        return name if self.is_tile_folder else without_suffix(name)

    @property
    def reader_key(self) -> str:
        """The key identifies a plugin reader's code, and is empty for the built-in readers."""
        return self.reader.key if self.reader else ""


def slide_at(path: Path, readers: SlideReaders | None = None) -> SlideFile:
    readers = readers or SlideReaders()
    return SlideFile(path, (path, *readers.companions_of(path)), reader=readers.for_name(path.name))


def discover(
    root: Path, is_slide_id: IsSlideId | None = None, readers: SlideReaders | None = None
) -> list[SlideFile]:
    """List the slides below `root`. A subfolder of plain images is one slide's tiles, unless the
    label table's IDs name no such folder: then each image is a slide."""
    readers = readers or SlideReaders()
    folders: dict[Path, list[Path]] = {}
    dicom: dict[Path, DicomFolder] = {}
    parts: set[Path] = set()
    for folder, names in walk(root):
        if (found := dicom_in(folder, names)).series or found.strays:
            dicom[folder] = found
        names = [name for name in names if name.lower().endswith(readers.suffixes)]
        # A folder comes before those inside it, so a slide is seen before its data folder.
        parts.update(_parts_of(folder, names, readers))
        files = [folder / name for name in names if not has_dicom_suffix(name)]
        if parts:  # Hashing paths is slow, and most folders have no parts.
            files = [file for file in files if file not in parts]
        if files:
            folders[folder] = files
    folders = _without_previews(root, folders, dicom, is_slide_id)
    tiled = {
        folder
        for folder, files in folders.items()
        if folder != root and folder not in dicom and _are_tiles(folder, files)
    }
    if is_slide_id and not any(_is_listed(folder, root, is_slide_id) for folder in tiled):
        tiled = set()
    slides = []
    for folder, files in folders.items():
        if folder in tiled:
            slides.append(SlideFile(folder, tuple(sorted(files, key=_natural_order)), True))
        else:
            slides += [slide_at(file, readers) for file in files]
    for path, members in _DicomNames(root, dicom, slides, is_slide_id).slides():
        slides.append(SlideFile(path, members, reader=readers.for_name(".dcm")))
    return slides


class _DicomNames:
    """A DICOM slide goes by the folder that it has to itself, or else by its largest file.
    Where a table's IDs fit only one of these, that one holds."""

    def __init__(
        self,
        root: Path,
        folders: Mapping[Path, DicomFolder],
        others: Iterable[SlideFile],
        is_slide_id: IsSlideId | None,
    ) -> None:
        self._root, self._folders, self._is_slide_id = root, folders, is_slide_id
        series = [members for found in folders.values() for members in found.series]
        files = [file for members in series for file in members]
        files += [file for found in folders.values() for file in found.strays]
        self._files_called = Counter(file.name for file in files)
        places = [members[0] for members in series]
        if places:  # A stray picture does not cost a slide its folder.
            places += [slide.path for slide in others if not _is_image(slide.files[0])]
        self._slides_below = Counter(above for place in places for above in place.parents)

    def slides(self) -> Iterator[tuple[Path, tuple[Path, ...]]]:
        """Yield each slide's path and files. A stray file that may be a damaged slide counts too,
        so that it is reported with a reason."""
        for folder, found in self._folders.items():
            if len(found.series) == 1:
                paths = [self._path_of(folder, found.series[0])]
            else:
                paths = [members[0] for members in found.series]
            yield from zip(paths, found.series, strict=True)
            is_one_slide = len(paths) == 1 and paths[0].is_dir()
            for file in found.strays:
                if not is_one_slide or self._is_own_id(file):
                    yield file, (file,)

    def _path_of(self, folder: Path, members: tuple[Path, ...]) -> Path:
        file, is_lone = members[0], len(members) == 1
        # Exports nest a slide's files, as in ID/DICOM/0001/.
        own = [above for above in file.parents if self._has_to_itself(above)]
        if self._is_slide_id:
            if not is_lone and self._is_listed(folder):
                return folder
            if self._is_own_id(file):
                return file
            if listed := next(filter(self._is_listed, own), None):
                return listed
            if is_lone and self._files_called[file.name] == 1:
                return file
        discs = [above for above in own if (above / "DICOMDIR").exists()]
        if discs and not has_dicom_suffix(file.name):
            return discs[0]
        if not is_lone:
            return folder
        named = [above for above in own if above.name.lower() not in _PLAIN_FOLDERS]
        is_folder_telling = folder in named and folder != self._root
        is_file_telling = not _SERIAL_NAME.fullmatch(without_suffix(file.name))
        return named[0] if named and (is_folder_telling or not is_file_telling) else file

    def _has_to_itself(self, folder: Path) -> bool:
        return folder.is_relative_to(self._root) and self._slides_below[folder] == 1

    def _is_listed(self, folder: Path) -> bool:
        if self._is_slide_id is None or folder == self._root:
            return False
        return _is_listed(folder, self._root, self._is_slide_id)

    def _is_own_id(self, file: Path) -> bool:
        """Where many folders have a 1.dcm, the ID `1` means none of those files."""
        if not (self._is_slide_id and self._is_slide_id(file.relative_to(self._root).as_posix())):
            return False
        # An ID without a folder fits the name in any folder, even in one that is made up.
        return self._files_called[file.name] == 1 or not self._is_slide_id(f"?/{file.name}")


def _is_listed(path: Path, root: Path, is_slide_id: IsSlideId) -> bool:
    return is_slide_id(path.name) or is_slide_id(path.relative_to(root).as_posix())


def _is_image(file: Path) -> bool:
    return file.name.lower().endswith(IMAGE_SUFFIXES)


def _parts_of(folder: Path, names: list[str], readers: SlideReaders) -> Iterator[Path]:
    for name in names:
        if name.lower().endswith(readers.suffixes_with_companions):
            file = folder / name
            # The pattern for a.vms also fits a_2.vms, which is a slide of its own.
            yield from (part for part in readers.companions_of(file) if part.suffix != file.suffix)


def _without_previews(
    root: Path,
    folders: Mapping[Path, list[Path]],
    dicom: Mapping[Path, DicomFolder],
    is_slide_id: IsSlideId | None,
) -> dict[Path, list[Path]]:
    """Leave out the labels, overviews and thumbnails that lie beside or below slides."""
    scans = {
        folder: {_stem(file) for file in files if not _is_image(file) and not _subject_of(file)}
        for folder, files in folders.items()
        if folder == root or not _are_tiles(folder, files)
    }
    for folder, found in dicom.items():
        names = {_stem(file) for members in found.series for file in members}
        scans[folder] = scans.get(folder, set()) | names | {_stem(folder)}
    all_scans = set().union(*scans.values())

    def is_preview(file: Path, scans_here: set[str]) -> bool:
        if not (subject := _subject_of(file)):
            return bool(scans_here) and _is_image(file) and _stem(file) in scans_here
        if is_slide_id and is_slide_id(file.name):
            return False
        if subject == _ITS_FOLDER:
            return _is_image(file) or bool(scans_here) or _stem(file.parent) in all_scans
        return subject in all_scans or (_is_image(file) and bool(scans_here))

    kept = {}
    for folder, files in folders.items():
        if all_scans and any(map(_PREVIEW_FOLDER.fullmatch, folder.relative_to(root).parts)):
            files = [file for file in files if not _is_image(file)]
        scans_here = scans.get(folder, set())
        if files := [file for file in files if not is_preview(file, scans_here)]:
            kept[folder] = files
    return kept


def _subject_of(file: Path) -> str | None:
    """Return the slide that a preview's name says it shows, such as `a` for a_label.jpg."""
    if not _PREVIEW_WORD.search(file.name):
        return None
    named = _PREVIEW_FILE.fullmatch(without_suffix(file.name))
    if not named or not file.name.lower().endswith(IMAGE_SUFFIXES + TIFF_SUFFIXES):
        return None
    if file.is_file() and file.stat().st_size > _LARGEST_PREVIEW_BYTES:
        return None  # It is a scan, such as that of the large section macro_12 beside the slide 12.
    return without_suffix(named[1] or named[2] or _ITS_FOLDER).casefold()


def _stem(path: Path) -> str:
    """A thumbnail may keep its slide's suffix, as in a.svs.jpg."""
    return without_suffix(without_suffix(path.name)).casefold()


def _are_tiles(folder: Path, files: list[Path]) -> bool:
    if len(files) == 1 and without_suffix(files[0].name) == folder.name:
        return False
    tiffs = [file for file in files if not _is_image(file)]
    if not all(file.suffix.lower() in (".tif", ".tiff") for file in tiffs):
        return False
    return not tiffs or _is_small_untiled(tiffs[0])


def _is_small_untiled(path: Path) -> bool:
    import tifffile

    from slidebench.slides.tiles import MAX_PRETILED_PX

    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return not page.is_tiled and max(page.shape) <= MAX_PRETILED_PX
    except (OSError, ValueError, IndexError):
        return False


def _natural_order(path: Path) -> list[int | str]:
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]
