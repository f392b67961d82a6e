"""A Markdown extension that makes the site read lists as a git host does.

Python-Markdown wants four spaces inside a list item and a blank line before a list. The pages
follow CommonMark, so this rewrites them.
"""

import re

from markdown import Extension
from markdown.preprocessors import Preprocessor

ITEM = re.compile(r" *(?:[-*]|\d+\.) +")


class Lists(Preprocessor):
    def run(self, lines):
        rewritten = []
        margins = []  # These are the columns at which the text of each open item starts.
        is_code = False
        for line in lines:
            text = line.lstrip(" ")
            indent = len(line) - len(text)
            item = not is_code and ITEM.match(line)
            depth = len(margins)
            while text and not is_code and margins and indent < margins[-1]:
                margins.pop()
            if margins and text:
                line = "    " * len(margins) + line[min(margins[-1], indent) :]
            if item:
                margins.append(item.end())
                is_after_block = rewritten and rewritten[-1].strip().startswith("```")
                rewritten += [""] if not depth or is_after_block else []
            is_code ^= text.startswith("```")
            rewritten.append(line)
        return rewritten


class CommonMark(Extension):
    def extendMarkdown(self, md):
        md.preprocessors.register(Lists(md), "lists", 40)  # It must run before fences are read.


def makeExtension(**options):
    return CommonMark(**options)
