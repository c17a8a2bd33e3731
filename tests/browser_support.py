"""Chromium, for the tests of pages."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CONTRASTS = """() => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => value / 255)
        .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
        .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
    };
    const texts = [...document.querySelectorAll("body *")].filter(element =>
        [...element.childNodes].some(child => child.nodeType === Node.TEXT_NODE && child.data.trim()));
    const ratios = texts.map(element => light(getComputedStyle(element).color) / light(behind(element)));
    return [light(behind(document.body)), Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)))];
}"""
"""The lightness of the page, and the least contrast of any text on it."""


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
