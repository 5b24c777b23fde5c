"""The assignment of images and regions to samples."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import PurePosixPath

from d2agri.errors import InputError
from d2agri.io.sample_table import SampleTableEntry
from d2agri.io.spreadsheets import normalize_text
from d2agri.results import ImageResult

# An image's name, and one of the job's named regions or None if the job has none.
type ImageRegionKey = tuple[str, str | None]


@dataclass(frozen=True)
class Sample:
    """A group of images or regions that is aggregated by itself.

    Attributes:
        is_implicit: whether it is a single image that the user did not define as a sample, by a subdirectory, a
            region or the sample table.
        table_entry: its entry in the sample table.
    """

    name: str
    members: tuple[ImageRegionKey, ...]
    is_implicit: bool = False
    table_entry: SampleTableEntry | None = None

    @property
    def image_names(self) -> list[str]:
        return list(dict.fromkeys(image_name for image_name, _ in self.members))


def _normalize_name(name: str) -> str:
    """Spreadsheets turn 007 into 7, Windows writes paths with backslashes, and macOS decomposes accents."""
    name = normalize_text(unicodedata.normalize("NFKC", name))
    if name.isdecimal():
        name = name.lstrip("0")
    return name.replace("\\", "/").casefold()


class _NameIndex:
    """Resolves a name from the sample table. An exact match takes precedence over the aliases."""

    def __init__(self, aliases_by_name: Mapping[str, Iterable[str]]) -> None:
        self._names = set(aliases_by_name)
        self._names_by_alias = defaultdict(list)
        for name, aliases in aliases_by_name.items():
            for alias in set(map(_normalize_name, aliases)):
                self._names_by_alias[alias].append(name)

    def resolve_name(self, query: str) -> str | None:
        if query in self._names:
            return query
        matches = self._names_by_alias.get(_normalize_name(query), [])
        if len(matches) > 1:
            raise InputError(f"--samples: {query} matches both {matches[0]} and {matches[1]}. Use the full name.")
        return matches[0] if matches else None


def _build_default_samples(subdirectories: Mapping[str, str], regions: Sequence[str | None]) -> dict[str, Sample]:
    """Make a sample of each subdirectory and of each image outside one, split by region."""
    stems = {image_name: str(PurePosixPath(image_name).with_suffix("")) for image_name in subdirectories}
    name_counts = Counter([*stems.values(), *set(subdirectories.values())])
    members_by_name = defaultdict(list)
    is_implicit_by_name: dict[str, bool] = {}
    for image_name, subdirectory in subdirectories.items():
        if subdirectory:
            base_name = subdirectory
        elif name_counts[stems[image_name]] == 1:
            base_name = stems[image_name]
        else:
            base_name = image_name
        for region in regions:
            name = f"{base_name}/{region}" if region else base_name
            members_by_name[name].append((image_name, region))
            is_implicit_by_name.setdefault(name, not subdirectory and not region)
    return {name: Sample(name, tuple(members), is_implicit_by_name[name]) for name, members in members_by_name.items()}


def _build_table_samples(
    table: Mapping[str, SampleTableEntry],
    default_samples: Mapping[str, Sample],
    image_names: Sequence[str],
    regions: Sequence[str | None],
) -> list[Sample]:
    """An entry that lists no images or regions takes the members of the default sample with its name."""
    sample_index = _NameIndex(
        {
            name: [name, *sample.image_names] if sample.is_implicit else [name]
            for name, sample in default_samples.items()
        }
    )
    image_index = _NameIndex({name: [name, PurePosixPath(name).name, PurePosixPath(name).stem] for name in image_names})
    region_index = _NameIndex({name: [name] for name in regions if name})
    sample_name_by_member: dict[ImageRegionKey, str] = {}
    samples = []
    for table_name, entry in table.items():
        name = table_name
        members: list[ImageRegionKey] = []
        default_name = None if entry.image_regions else sample_index.resolve_name(table_name)
        if default_name:
            members += default_samples[default_name].members
            # Restore the leading zeros that a spreadsheet has removed.
            if default_name.isdecimal():
                name = default_name

        for image_query, region_query in entry.image_regions:
            region = region_index.resolve_name(region_query) if region_query else None
            if region_query and not region:
                raise InputError(
                    f"--samples: {table_name} has the region {region_query}, which the job does not define."
                )
            entry_images = [image_index.resolve_name(image_query) or image_query] if image_query else image_names
            members += product(entry_images, [region] if region else regions)

        for member in members:
            other_name = sample_name_by_member.setdefault(member, table_name)
            if other_name != table_name:
                raise InputError(f"--samples: {member[0]} belongs to both {other_name} and {table_name}.")
        samples.append(Sample(name, tuple(dict.fromkeys(members)), table_entry=entry))
    return samples


class SamplePlan:
    """The samples of a run.

    Args:
        subdirectories: by input name, its subdirectory of the inputs, or "".
        region_names: the job's named regions.
        table: the entries of `--samples`, by sample name.

    Attributes:
        samples: those of the table, followed by the default samples of whatever the table does not list.

    Raises:
        InputError: if the table is ambiguous, or assigns an image or region twice.
    """

    def __init__(
        self, subdirectories: Mapping[str, str], region_names: Sequence[str], table: Mapping[str, SampleTableEntry]
    ) -> None:
        regions: Sequence[str | None] = region_names or [None]
        default_samples = _build_default_samples(subdirectories, regions)
        self.samples = _build_table_samples(table, default_samples, list(subdirectories), regions)

        self._regions = regions
        listed_names = {sample.name for sample in self.samples}
        listed_members = {member for sample in self.samples for member in sample.members}
        for sample in default_samples.values():
            members = tuple(member for member in sample.members if member not in listed_members)
            if members:
                name = f"{sample.name} (not listed)" if sample.name in listed_names else sample.name
                self.samples.append(Sample(name, members, sample.is_implicit))
        self._sample_name_by_member = {member: sample.name for sample in self.samples for member in sample.members}

    def get_sample_names(self, image_name: str) -> tuple[str | None, ...]:
        """Return the sample of each of an image's regions, or its only sample if the job has no regions."""
        return tuple(self._sample_name_by_member.get((image_name, region)) for region in self._regions)

    def assign_samples(self, result: ImageResult) -> ImageResult:
        """Return `result` with `sample` set on its instances and, unless the job has regions, on itself."""
        instances = []
        for instance in result.instances:
            sample_name = self._sample_name_by_member.get((result.name, instance.region))
            instances.append(instance if instance.sample == sample_name else replace(instance, sample=sample_name))
        return replace(result, instances=tuple(instances), sample=self._sample_name_by_member.get((result.name, None)))
