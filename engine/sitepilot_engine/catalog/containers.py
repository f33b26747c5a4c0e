"""The `container` key: a local image, a path on the site, or a URL."""

import os
import re
from collections.abc import Iterable

from msgspec.structs import replace

from sitepilot_engine.catalog.task_index import GroupDeclaration
from sitepilot_engine.config.text_files import suggest_nearest_file
from sitepilot_engine.model.plan import Container, Input, ResourceRequirements, SiteInput, TaskSpec

_IMAGE_DESTINATION = ".sitepilot-image.sif"  # in the attempt's directory


def validate_containers(declaration: GroupDeclaration, *, requires_image: bool) -> None:
    """Validate the group's `container` and those of its `on` tables. With `requires_image`, local ones must exist."""
    keys = declaration.keys
    layers = [
        (keys, declaration.location),
        *((each, declaration.location / "on" / name) for name, each in keys.on.items()),
    ]
    for layer, layer_location in layers:
        image, location = layer.container or "", layer_location / "container"
        if "{" in image or "\n" in image:
            raise location.build_error("this key takes one literal path or URL. Use one group for each image.")
        if not _is_local_image(image):
            continue
        if keys.directory:
            raise location.build_error("with `directory`, no file is sent. Give the image's absolute path on the site.")
        if requires_image and not os.path.isfile(path := location.resolve_path(image)):
            fix_hint = (
                suggest_nearest_file(path) or " Write a path on the site as /PATH, and a registry as docker://NAME."
            )
            raise location.build_error(f'"{image}" is not a file in {location.directory}.{fix_hint}')


def add_container(
    spec: TaskSpec, requirements: ResourceRequirements, base_directory: str, site_inputs: Iterable[SiteInput] = ()
) -> TaskSpec:
    """Return `spec` with the container of `requirements`. A local image becomes one of its inputs."""
    image, inputs = requirements.container, spec.inputs
    if _is_local_image(image):
        image_input = Input(base_directory, os.path.normpath(image), destination=_IMAGE_DESTINATION)
        image, inputs = f"./{_IMAGE_DESTINATION}", (*inputs, image_input)
    bind_paths = tuple(_get_glob_directory(each.path) if each.is_glob else each.path for each in site_inputs)
    return replace(spec, inputs=inputs, container=Container(image, requirements.gpus > 0, bind_paths))


def _get_glob_directory(pattern: str) -> str:
    return os.path.dirname(re.split(r"[*?\[]", pattern, maxsplit=1)[0])


def _is_local_image(image: str) -> bool:
    return bool(image) and "://" not in image and not image.startswith(("/", "~"))
