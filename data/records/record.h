#pragma once

// Finds the document or the chat in a record. Errors leave it to the caller to say where the record lies.

#include <variant>

#include "chat/chat_template.h"
#include "data/data_file.h"
#include "data/records/reader.h"

namespace mantissa {

std::unique_ptr<RecordReader> open_records(const DataFile& file, const std::string& text_field);

// The record as an object.
jinja::Value fields_of(const RawRecord& record);
// Whether it has the fields of a document or of a chat, under their usual names.
bool has_known_field(const jinja::Value& fields);
// Such as "its fields are id, title".
std::string describe_fields(const jinja::Value& fields);

// The text in the field of this name, which must be there.
std::string text_field_of(const jinja::Value& fields, std::string_view name);

// The field of this name, if it is there and not null. It must be a whole number from 0 on.
std::optional<int64_t> count_field_of(const jinja::Value& fields, std::string_view name);

// A string for a document, none if its field is null, or a chat.
using Content = std::variant<jinja::Value, Chat>;
Content content_of(const jinja::Value& fields, const std::string& text_field);

}  // namespace mantissa
