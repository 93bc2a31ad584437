"""Tells latitude from longitude by the names of columns."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

LATITUDE, LONGITUDE = 0, 1

# For each axis: words that mean it wherever they stand, and those that must stand alone.
_WORDS = (
    (
        "latitud(?:ine|e)?|breitengrad|breedtegraad|широта|纬度|緯度|위도",
        "lat|lats|lati|lt|breite|enlem|szerokosc|northing|north",
    ),
    (
        "longitud(?!inal)(?:ine|e)?|la?e?ngengrad|lengtegraad|долгота|经度|經度|経度|경도",
        "long|lons|lon|lng|longs|longi|lg|ln|laenge|lange|boylam|dlugosc|easting|east",
    ),
)
_USUAL = (
    re.compile(r"(decimal)?lat(itude)?(deg(rees)?)?"),
    re.compile(r"(decimal)?(lon|lng|long|longitude)(deg(rees)?)?"),
)
_ANYWHERE = [re.compile(f"{long}|{short}") for long, short in _WORDS]
_ALONE = [re.compile(f"{long}|(?<![^ ])(?:{short})(?![^ ])") for long, short in _WORDS]
_MAP_AXES = re.compile(r"(?<![^ ])([xy])(?: ?coord\w*)?(?![^ ])")

# Too short to be sure of: what may stand for the longitude, and then for the latitude.
_HINTS = (
    ("x", "y"), ("e", "n"), ("lo", "la"), ("lgt", "ltd"), ("lambda", "phi"), ("λ", "φ"),
    ("ost", "nord"), ("est", "nord"), ("este", "norte"), ("oost", "noord"), ("rechts", "hoch"),
)  # fmt: skip
_GEOJSON_FIRST = re.compile(r"(?i).*(?:geo|loc)\w*\Wcoordinates[\W_]+0\W?")
_HEMISPHERE = re.compile(r"(?:.* )?(?:dir|direction|ref|hem|hemi|hemisphere|ns|ew|n s|e w)")


def _words(name: str) -> str:
    """In lower case and without accents, with a space wherever one word ends."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", unicodedata.normalize("NFKC", name))
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", spaced.casefold()))
    return unicodedata.normalize("NFC", plain).replace("ł", "l").strip()


def axis_of(name: str) -> int | None:
    """`LATITUDE` or `LONGITUDE`, if the name has a word for one and none for the other."""
    axes = [axis for axis, pattern in enumerate(_ALONE) if pattern.search(_words(name))]
    return axes[0] if len(axes) == 1 else None


def find_pair(names: Mapping[int, str]) -> list[int]:
    """The positions of the latitude and the longitude, or none if the names leave a doubt."""
    joined = {at: re.sub(r"[\s_-]", "", name.casefold()) for at, name in names.items()}
    usual = [[at for at in names if pattern.fullmatch(joined[at])] for pattern in _USUAL]
    if len(usual[0]) == len(usual[1]) == 1:
        return usual[0] + usual[1]
    # Names that differ in just this word, as startlat and startlng do.
    rests = [
        {pattern.sub("", name, 1): at for at, name in joined.items() if pattern.search(name)}
        for pattern in _ANYWHERE
    ]
    if shared := rests[0].keys() & rests[1].keys():
        return [by_rest[rest] for rest in shared for by_rest in rests] if len(shared) == 1 else []
    worded = [[at for at in names if axis_of(names[at]) == axis] for axis in (LATITUDE, LONGITUDE)]
    return worded[0] + worded[1] if len(worded[0]) == len(worded[1]) == 1 else []


def may_be_longitude_first(first: str, second: str) -> bool:
    """On a map x is the longitude, but people also call any first column x."""
    one, other = first.casefold(), second.casefold()
    hinted = any(
        one[: match.start()] + latitude + one[match.end() :] == other
        for longitude, latitude in _HINTS
        for match in re.finditer(longitude, one)
    )
    found = [_MAP_AXES.findall(_words(name)) for name in (first, second)]
    return hinted or found == [["x"], ["y"]] or bool(_GEOJSON_FIRST.fullmatch(first))


def is_hemisphere(name: str) -> bool:
    """Whether it is like `lon_dir`, `GPSLatitudeRef` or `E/W`."""
    words = _words(name)
    if words in ("ns", "ew", "n s", "e w"):
        return True
    return axis_of(name) is not None and bool(_HEMISPHERE.fullmatch(words))


def is_longitude_first(name: str, names: Sequence[str]) -> bool:
    """Of one column that holds both: `lon_lat`, or GeoJSON's coordinates."""
    parent = name.removesuffix("coordinates")
    fields = {other.removeprefix(parent) for other in names if other.startswith(parent)}
    if fields - {"bbox"} == {"type", "coordinates"}:
        return True
    name = name.casefold()
    both = re.search(r"(lon|lng|long|longitude)[\W_]*lat", name)
    return bool(both) or name.endswith("geometry.coordinates")
